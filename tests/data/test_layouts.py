"""Rows in the layouts and the files of public data sets give the same prompts, replies and tools."""

import csv
import json

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import xxhash

from tercet.config.data import Source
from tercet.data.sets import TaskSet
from tercet.data.tasks import TaskReader
from tercet.errors import TercetError
from tercet.launch.preflight import rows_of


def said(role, content, **fields):
    return {"role": role, "content": content} | fields


def turns(*pairs):
    return [{"from": speaker, "value": value} for speaker, value in pairs]


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


S, Q, A, B = said("system", "s"), said("user", "what is it?"), said("assistant", "a"), said("assistant", "b")
QUESTION = Q["content"]
ADD, FIND = tool("add", a={"type": "integer", "default": 1}), tool("find", city={"type": "string"})
CALL, RESULT = call("add", a=1), said("tool", "2")
FLAT_CALL = json.dumps(CALL["function"])
CALLING = said("assistant", "", tool_calls=[CALL])
COMPLETION = {"object": "chat.completion", "choices": [{"index": 0, "message": A | {"refusal": None}}]}


@pytest.fixture
def reader(project):
    def make(*overrides):
        config = project.config("tasks.prompt=null", *overrides)
        return TaskReader(config, config.train_sources[0])

    return make


SFT_ROWS = {
    "ShareGPT": (
        {"system": "s", "conversations": turns(("human", QUESTION), ("gpt", "a"))},
        ("", [S, Q, A], []),
    ),
    "ShareGPT with calls": (
        {
            "conversation": turns(
                ("Human", QUESTION), ("function_call", FLAT_CALL), ("observation", "2"), ("gpt", "a")
            ),
            "tools": json.dumps([ADD["function"]]),
        },
        ("", [Q, CALLING, RESULT, A], [ADD["function"]]),
    ),
    "words and calls in a row are one turn": (
        {"conversations": turns(("human", QUESTION), ("gpt", "a"), *[("function_call", FLAT_CALL)] * 2)},
        ("", [Q, A | {"tool_calls": [CALL, CALL]}], []),
    ),
    "thinking before a list of calls": (
        {"conversations": turns(("human", QUESTION), ("function_call", f"<think>hm</think>\n[{FLAT_CALL}]"))},
        ("", [Q, CALLING | {"content": "<think>hm</think>"}], []),
    ),
    "calls and results in tags": (
        {
            "conversations": turns(
                ("human", QUESTION),
                ("gpt", f"<tool_call>\n{FLAT_CALL}\n</tool_call>\n" * 2),
                ("tool", "<tool_response>\n2\n</tool_response>\n" * 2),
            )
        },
        ("", [Q, CALLING | {"tool_calls": [CALL, CALL]}, RESULT, RESULT], []),
    ),
    "tags that the system message explains": (
        {
            "conversations": turns(("system", "<tools>add</tools>"), ("tool", "<tool_response>2</tool_response>")),
            "tools": [ADD],
        },
        ("", [said("system", "<tools>add</tools>"), said("user", "<tool_response>2</tool_response>")], []),
    ),
    "an object of lists": ({"conversations": {"from": ["human", "gpt"], "value": [QUESTION, "a"]}}, ("", [Q, A], [])),
    "a list of texts": ({"conversations": [QUESTION, "a"]}, ("", [Q, A], [])),
    "unknown fields stay": (
        {"messages": [Q, A | {"weight": 0, "mood": "calm", "name": None}]},
        ("", [Q, A | {"weight": 0, "mood": "calm"}], []),
    ),
    "legacy functions": (
        {
            "messages": [Q, said("assistant", None, function_call=CALL["function"]), said("function", "2", name="add")],
            "functions": [ADD["function"]],
        },
        ("", [Q, {"role": "assistant", "tool_calls": [CALL]}, RESULT | {"name": "add"}], [ADD["function"]]),
    ),
    "calls as text": (
        {
            "messages": [Q | {"tool_calls": "[]"}, CALLING | {"tool_calls": json.dumps([CALL])}],
            "tools": [json.dumps(ADD)],
        },
        ("", [Q, CALLING], [ADD]),
    ),
    "a null that is meant": (
        {"messages": [Q, CALLING | {"tool_calls": [call("add", a=None)]}], "tools": [tool("add", a={"default": None})]},
        ("", [Q, CALLING | {"tool_calls": [call("add", a=None)]}], [tool("add", a={"default": None})]),
    ),
    "a log": ({"request": {"messages": [Q], "tools": [ADD]}, "response": COMPLETION}, ([Q], [A], [ADD])),
    "a log as text": ({"request": json.dumps({"messages": [Q]}), "response": json.dumps(COMPLETION)}, ([Q], [A], [])),
    "Anthropic's log": (
        {"request": {"system": "s", "messages": [Q]}, "response": A | {"type": "message", "stop_reason": "end_turn"}},
        ([S, Q], [A], []),
    ),
    "a joined batch": (
        {"custom_id": "1", "body": {"messages": [Q]}, "response": {"status_code": 200, "body": COMPLETION}},
        ([Q], [A], []),
    ),
    "messages and a reply": ({"messages": [Q, A, Q], "response": "b"}, ([Q, A, Q], "b", [])),
    "a trace and its gold answer": ({"messages": [Q, CALLING, RESULT], "answer": "2"}, ("", [Q, CALLING, RESULT], [])),
    "Alpaca": ({"instruction": "add", "input": "1 2", "output": "3"}, ("add\n\n1 2", "3", [])),
    "Alpaca without input": ({"instruction": "add", "input": "", "output": 3}, ("add", "3", [])),
    "Alpaca with history": (
        {"instruction": QUESTION, "output": "b", "system": "s", "history": [[QUESTION, "a"]]},
        ([S, Q, A, Q], "b", []),
    ),
    "a text column comes first": ({"instruction": "add", "output": "3", "text": "add: 3"}, ("", "add: 3", [])),
    "a completion that repeats its prompt": ({"prompt": QUESTION, "completion": [Q, A]}, (QUESTION, [A], [])),
    "JSON that is a reply": (
        {"prompt": "q", "completion": '[{"from": "Oslo", "value": 3}]', "tools": ["saw"]},
        ("q", '[{"from": "Oslo", "value": 3}]', []),
    ),
    "a message that is a reply's text": ({"prompt": "q", "completion": json.dumps(A)}, ("q", json.dumps(A), [])),
}


@pytest.mark.parametrize("name", SFT_ROWS)
def test_a_row_to_imitate(reader, name):
    row, (prompt, reply, tools) = SFT_ROWS[name]
    before = json.dumps(row)
    assert reader("algorithm=sft").demonstrations(row) == (prompt, {"demonstration": reply}, tools)
    assert json.dumps(row) == before


GPT_A, GPT_B = turns(("gpt", "a"), ("gpt", "b"))
DPO_ROWS = {
    "UltraFeedback": (
        {"prompt": QUESTION + "\n", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]},
        (QUESTION + "\n", [A], [B]),
    ),
    "a repeat with more": ({"prompt": QUESTION, "chosen": [S, Q, A], "rejected": [S, Q, B]}, ([S, Q], [A], [B])),
    "a repeat with less": ({"prompt": [S, Q], "chosen": [Q, A], "rejected": [Q, B]}, ([S, Q], [A], [B])),
    "a repeat of the first turn": (
        {"prompt": QUESTION, "chosen": [Q, A, Q, A], "rejected": [Q, A, Q, B]},
        ([Q, A, Q], [A], [B]),
    ),
    "a repeat in text": (
        {"prompt": QUESTION, "chosen": QUESTION + " a", "rejected": QUESTION + " b"},
        (QUESTION, " a", " b"),
    ),
    "a greeting is no repeat": ({"prompt": "hi", "chosen": "hi there", "rejected": "hi!"}, ("hi", "hi there", "hi!")),
    "no prompt": ({"chosen": [Q, A], "rejected": [Q, B], "question": QUESTION}, ("", [Q, A], [Q, B])),
    "no prompt, in text": (
        {"chosen": f"Human: {QUESTION} a", "rejected": f"Human: {QUESTION} b", "question": QUESTION},
        ("", f"Human: {QUESTION} a", f"Human: {QUESTION} b"),
    ),
    "ShareGPT": ({"conversations": turns(("human", QUESTION)), "chosen": GPT_A, "rejected": GPT_B}, ([Q], [A], [B])),
    "OpenAI": (
        {"input": {"messages": [Q], "tools": []}, "preferred_output": [A], "non_preferred_output": [B]},
        ([Q], [A], [B]),
    ),
    "Alpaca": ({"instruction": "add", "input": "1 2", "chosen": "a", "rejected": "b"}, ("add\n\n1 2", "a", "b")),
    "Orca": ({"system": "s", "question": QUESTION, "chosen": "a", "rejected": "b"}, ([S, Q], "a", "b")),
}


@pytest.mark.parametrize("name", DPO_ROWS)
def test_a_pair_has_its_question_once(reader, name):
    row, (prompt, chosen, rejected) = DPO_ROWS[name]
    pairs = reader("algorithm=dpo")
    assert pairs.demonstrations(row) == (prompt, {"chosen": chosen, "rejected": rejected}, [])
    assert pairs.unused(row) == []


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        ({"messages": [S, Q], "answer": "7"}, [S, Q], "7"),
        ({"messages": [Q, A, Q, B]}, [Q, A, Q], "b"),
        ({"messages": [Q, CALLING, RESULT, A], "answer": "7"}, [Q], "7"),
        ({"conversations": turns(("human", QUESTION), ("gpt", "a")), "system": "s"}, [S, Q], "a"),
        ({"custom_id": "1", "body": {"messages": [Q]}, "answer": "7"}, [Q], "7"),
        ({"request": {"messages": [Q]}, "response": COMPLETION}, [Q], "a"),
        ({"instruction": "add", "input": "1 2", "output": "3"}, "add\n\n1 2", "3"),
        ({"prompt": [Q, A], "messages": [Q, B], "answer": "7"}, [Q, A], "7"),
    ],
)
def test_a_task_never_has_its_reference_reply_in_its_prompt(reader, row, prompt, answer):
    assert reader("rewards=[exact_match]").prepare(row) == (prompt, row | {"answer": answer})


def test_a_template_words_text_parts_and_may_use_the_tools_column(reader):
    parts = [{"type": "text", "text": "8 times "}, {"type": "text", "text": "9?"}]
    worded = reader("tasks.template='Solve {{ prompt }}'")
    for column in ("prompt", "messages"):
        assert worded.prepare({column: [said("user", parts)]})[0] == [said("user", "Solve 8 times 9?")]
    row = {"prompt": "q", "tools": json.dumps([ADD])}
    assert worded.tools(row) == [ADD]
    assert reader("tasks.template='{{ tools }} {{ prompt }}'").tools(row) == []


CHATS = [
    {"messages": [Q, CALLING, RESULT, A], "tools": [ADD]},
    {"messages": [Q, said("assistant", "", tool_calls=[call("find", city="Oslo") | {"id": "c"}])], "tools": [FIND]},
]


def save_cells(path, spell):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([list(CHATS[0]), *([spell(cell) for cell in row.values()] for row in CHATS)])


def save_dataset(path, **options):
    import datasets

    datasets.Dataset.from_list(CHATS, **options).save_to_disk(path)


def save_as_json_type(path):
    import datasets

    listed = datasets.List(datasets.Json())
    datasets.Dataset.from_list(CHATS, datasets.Features(messages=listed, tools=listed)).to_parquet(path)


SAVERS = {
    "json.csv": lambda path: save_cells(path, lambda cell: json.dumps(cell, indent=1)),
    "pandas.csv": lambda path: save_cells(path, repr),
    "padded.parquet": lambda path: pq.write_table(pa.Table.from_pylist(CHATS), path),
    "json.parquet": save_as_json_type,
    "feather.arrow": lambda path: pyarrow.feather.write_feather(pa.Table.from_pylist(CHATS), path),
    "chats.feather": lambda path: pyarrow.feather.write_feather(pa.Table.from_pylist(CHATS), path),
    "padded.json": lambda path: path.write_text(json.dumps(pa.Table.from_pylist(CHATS).to_pylist())),
    "folder": save_dataset,
    "dataset": save_dataset,
}


@pytest.mark.parametrize("name", SAVERS)
def test_calls_and_tools_come_out_of_every_file_as_they_went_in(reader, tmp_path, name):
    SAVERS[name](path := tmp_path / name)
    tasks = TaskSet(Source(dataset=str(path)) if name == "dataset" else Source(path=path), "tasks")
    found = [reader("algorithm=sft").demonstrations(row) for _, row in rows_of(tasks)]
    assert found == [("", {"demonstration": row["messages"]}, row["tools"]) for row in CHATS]


def test_arrow_padding_goes_from_calls_and_stays_in_other_columns_and_the_fingerprint(tmp_path):
    calls = [call("add", a={"x": 1}), call("add", a={"y": 2}, b=3)]
    rows = [{"prompt": [CALLING | {"tool_calls": [made]}], "expected": made} for made in calls]
    pq.write_table(table := pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    tasks = TaskSet(Source(path=tmp_path / "a.parquet"), "tasks")
    assert tasks.row(0) == {"prompt": rows[0]["prompt"], "expected": call("add", a={"x": 1, "y": None}, b=None)}
    of_file = xxhash.xxh3_128_hexdigest(json.dumps([2, table.to_pylist()]).encode())
    assert tasks.former_fingerprint() == xxhash.xxh3_128_hexdigest(of_file.encode())


def test_messages_of_the_map_type_are_read(reader, tmp_path):
    column = pa.array([[list(Q.items()), list(A.items())]], pa.list_(pa.map_(pa.string(), pa.string())))
    pq.write_table(pa.table({"messages": column}), tmp_path / "a.parquet")
    row = TaskSet(Source(path=tmp_path / "a.parquet"), "tasks").row(0)
    assert reader("algorithm=sft").demonstrations(row).replies == {"demonstration": [Q, A]}


def test_a_file_of_one_conversation_is_one_row(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(row := {"conversations": turns(("human", "q"), ("gpt", "a"))}))
    assert [found for _, found in rows_of(TaskSet(Source(path=tmp_path / "a.json"), "tasks"))] == [row]


@pytest.mark.parametrize(
    "columns",
    [
        {"image": "cat.PNG"},
        {"Images": '["https://example.org/1"]'},
        {"audio": {"array": [0.1], "sampling_rate": 16000}},
        {"video_path": "a.mp4"},
        {"figure": [{"bytes": "b'\\x89PNG'", "path": None}]},
        {"prompt": [said("user", [{"type": "image_url", "image_url": {"url": "x"}}])]},
        {"prompt": [said("user", [{"type": "image"}, {"type": "text", "text": "q"}])]},
        {"prompt": [Q | {"images": ["a.jpg"]}]},
    ],
)
def test_a_sound_a_video_or_an_image_for_a_text_model_is_refused(reader, columns):
    row = {"prompt": "q", "completion": "a"} | columns
    for read in (reader().prepare, reader("algorithm=sft").demonstrations):
        with pytest.raises(TercetError, match=r"holds an image, and .* reads only text|holds sound or video"):
            read(row)


@pytest.mark.parametrize("image", [None, "", [], "[]", [None], {"bytes": None, "path": None}, "python:3.11-slim"])
def test_an_image_column_without_a_picture_is_ordinary(reader, image):
    assert reader().prepare({"prompt": "q", "image": image}) == ("q", {"prompt": "q", "image": image})


def test_the_pictures_of_a_data_set_are_refused_unless_map_removes_them(project, reader, tmp_path):
    import datasets

    features = datasets.Features(prompt=datasets.Value("string"), picture=datasets.Image())
    rows = [{"prompt": "q", "picture": {"bytes": b"never decoded", "path": None}}]
    datasets.Dataset.from_list(rows, features).save_to_disk(tmp_path / "saved")
    ((_, row),) = rows_of(TaskSet(Source(dataset=str(tmp_path / "saved")), "tasks"))
    with pytest.raises(TercetError, match="the column 'picture' holds an image"):
        reader().prepare(row)
    project.write("no_pictures.py", "def drop(row): return {'picture': None}")
    assert reader("tasks.map=no_pictures.py:drop").prepare(row)[0] == "q"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"conversations": turns(("narrator", "q"))}, "'conversations', message 1: it is from 'narrator'"),
        ({"conversations": turns(("human", "q"), ("function_call", "{add"))}, "message 2: its `value` should be calls"),
        ({"messages": [Q, {"role": "assistant", "text": "a"}]}, "message 2: it has no `content`"),
        ({"messages": json.dumps([Q, A])[:-3]}, "'messages' is not valid JSON"),
        ({"messages": "[" * 100_000}, "'messages' is not valid JSON"),
        ({"messages": [Q, A], "tools": json.dumps([ADD])[:-3]}, "'tools' looks like the schemas of tools"),
        ({"messages": [Q, A], "tools": [ADD, {"type": "web_search"}]}, "not a function's schema"),
        ({"custom_id": "1", "response": {"body": COMPLETION}}, "the output of a batch, which has no prompts"),
        ({"request": {"messages": [Q]}, "response": {"choices": COMPLETION["choices"] * 2}}, "has 2 choices"),
    ],
)
def test_a_row_that_cannot_be_read_says_why(reader, row, message):
    with pytest.raises(TercetError) as raised:
        reader("algorithm=sft").demonstrations(row)
    assert message in str(raised.value)


def test_columns_that_the_model_would_never_see_are_named(project, reader):
    row = {"id": 1, "prompt": "q", "answer": "a", "Reasoning": "hm", "system": "s", "input": "", "tools": ["saw"]}
    assert reader("algorithm=sft").unused(row) == ["Reasoning", "system", "tools"]
    assert reader().unused(row) == ["system", "tools"]
    assert reader("tasks.template='{{ system }} {{ tools }} {{ prompt }}'").unused(row) == []
    project.write("thinking.py", "def think(row): return {'answer': row['reasoning'] + row.get('system')}")
    assert reader("algorithm=sft", "tasks.map=thinking.py:think").unused(row) == ["tools"]
    assert reader("algorithm=sft").unused({"system": "other", "messages": [S, Q, A], "prompt": QUESTION}) == ["system"]
