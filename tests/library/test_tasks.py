import json

import pytest

from tercet.errors import TercetError
from tercet.tasks import TaskFile, TaskReader

ROWS = [{"question": "café\u2028two", "answer": "007"}, {"question": "b", "answer": 2}]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(tmp_path, data):
    (tmp_path / "tasks.jsonl").write_bytes(data)
    return TaskFile(tmp_path / "tasks.jsonl", "tasks.path")


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        ("\n" + CLEAN.replace("\n", "  \n\n")).encode(),
        CLEAN.strip().encode(),
    ],
    ids=["BOM", "UTF-16", "CRLF", "CR", "blank lines", "no last newline"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, data):
    file = read(tmp_path, data)
    assert [(file[i].id, file[i].row) for i in range(len(file))] == list(enumerate(ROWS))
    assert file.fingerprint == read(tmp_path, CLEAN.encode()).fingerprint


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\n\n", "holds no tasks"),
        (b'{"a": 1}\n\n{"a": \n', "line 3: each line should be one JSON object"),
        (b"1\n", "line 1: each line should be one JSON object (found 1)"),
        (b'[\n{"a": 1}\n]', "looks like a JSON array"),
        (b'{"a": 1}\n{"a": "caf\xe9"}\n', "line 2: this is not UTF-8"),
        (b'{"a": "\\ud83d"}', "surrogate"),
        (b'{"a":' + b"[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_names_the_line_and_the_cause(tmp_path, data, message):
    with pytest.raises(TercetError) as raised:
        read(tmp_path, data)
    assert message in str(raised.value)


def test_an_id_column_names_the_task_and_missing_columns_are_none(tmp_path):
    file = read(tmp_path, b'{"id": "x", "a": 1}\n{"id": 7, "b": 2}\n')
    assert [file[0].id, file[1].id] == ["x", 7]
    assert file[1].row == {"id": 7, "a": None, "b": 2}


def test_map_adds_columns_and_can_import_its_siblings(project):
    project.write("wording_for_map.py", "SUFFIX = ' be brief'")
    project.write(
        "mapping.py", "from wording_for_map import SUFFIX\ndef ask(row): return {'question': row['q'] + SUFFIX}"
    )
    prompt, row = TaskReader(project.config("tasks.map=mapping.py:ask")).prepare({"q": "why"})
    assert (prompt, row) == ("why be brief", {"q": "why", "question": "why be brief"})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"Question": "a", "answer": 1}, "no column 'question' (tasks.prompt). Did you mean 'Question'?"),
        ({"question": "a", "answr": 1}, "no column 'answer' (tasks.answer). Did you mean 'answr'?"),
        ({"question": " ", "answer": 1}, "should be text or a list"),
        ({"question": [{"content": "a"}], "answer": 1}, "should be text or a list"),
    ],
)
def test_a_row_without_what_the_config_names_is_refused(project, row, message):
    with pytest.raises(TercetError) as raised:
        TaskReader(project.config("rewards=[math]")).prepare(row)
    assert message in str(raised.value)
