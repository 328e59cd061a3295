import json

import pytest

from support.chats import ADD, family_tokenizer, real_template
from tercet.chat import demonstrations
from tercet.chat.renderer import Chat
from tercet.data.tasks import TaskReader
from tercet.errors import TercetError

Q, A, B = ({"role": role, "content": text} for role, text in (("user", "q"), ("assistant", "a"), ("assistant", "b")))


def shown(project, row, *overrides, template=None):
    """Each experience's text, with what has a loss between square brackets."""
    config = project.config("algorithm.name=sft", *overrides)
    chat, (source,) = Chat(config, config.model.path), config.train_sources
    if template:
        chat.tokenizer = family_tokenizer(real_template(template))
    texts = []
    for experience in demonstrations.encode(chat, TaskReader(config, source).demonstrations(row), source.system):
        pieces = [chat.decode([token], special=True) for token in experience.tokens.tolist()]
        texts.append(
            "".join(f"[{p}]" if loss else p for p, loss in zip(pieces, experience.mask, strict=True)).replace("][", "")
        )
    return texts


@pytest.mark.parametrize(
    ("row", "overrides", "expected"),
    [
        ({"question": "q", "completion": "a"}, (), "<s><user>q</s><assistant>[a</s>]"),
        ({"question": "q", "response": 7}, ("tasks.system=s",), "<s><system>s</s><user>q</s><assistant>[7</s>]"),
        ({"question": "q", "gold": "a"}, ("tasks.answer=gold", "tasks.chat=false"), "<s>q[a</s>]"),
        ({"question": [Q, A, Q], "completion": [B]}, (), "<s><user>q</s><assistant>a</s><user>q</s><assistant>[b</s>]"),
        ({"messages": [Q, A, Q, B, Q]}, (), "<s><user>q</s><assistant>[a</s>]<user>q</s><assistant>[b</s>]"),
        ({"text": "abc"}, (), "<s>[abc</s>]"),
    ],
)
def test_only_the_replies_have_a_loss(project, row, overrides, expected):
    assert shown(project, row, *overrides) == [expected]


@pytest.mark.parametrize(
    "row", [{"question": "q", "chosen": "a", "rejected": "b"}, {"chosen": [Q, A], "rejected": [Q, B]}]
)
def test_a_pair_may_have_its_prompt_apart_or_inside(project, row):
    assert shown(project, row, "algorithm.name=dpo") == [f"<s><user>q</s><assistant>[{letter}</s>]" for letter in "ab"]


def test_a_template_that_strips_old_thinking_gives_a_sequence_for_each_turn(project):
    thought = {"role": "assistant", "content": "<think>\nhm\n</think>\n\na"}
    first, second = shown(project, {"messages": [Q, thought, Q, thought]}, template="qwen3")
    reply = f"[{thought['content']}<|im_end|>]"
    assert first.endswith(reply) and second.endswith(reply) and second.count("hm") == 1


TRAILS = {"qwen2_5": "<|im_end|>", "gptoss": "<|call|>", "gemma4": "<|tool_response>", "qwen3_8": "<|im_end|>"}


def calling(arguments, **fields):
    call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]} | fields


@pytest.mark.parametrize("template", [*TRAILS, "smollm2", "phi4"])
@pytest.mark.parametrize(
    "row",
    [
        {"messages": [Q, calling('{"a": 1}', content=None)], "tools": json.dumps([ADD])},
        {"messages": [Q, calling(json.dumps('{"a": 1}'))], "tools": [ADD["function"]]},
        {"messages": [Q, calling({"a": 1, "note": None, "city": None})], "tools": [ADD]},
        {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "q"}]},
                {"role": "assistant", "content": [{"type": "tool_use", "name": "add", "input": {"a": 1}}]},
            ],
            "tools": [{"name": "add", "description": "Adds.", "input_schema": ADD["function"]["parameters"]}],
        },
    ],
    ids=["an OpenAI log", "encoded twice", "padded", "Anthropic's blocks"],
)
def test_a_call_teaches_the_same_tokens_however_it_is_stored(project, template, row):
    (text,) = shown(project, row, template=template)
    assert [text] == shown(project, {"messages": [Q, calling({"a": 1})], "tools": [ADD]}, template=template)
    assert "Adds." in text and "add" in text.rpartition("[")[2] and text.endswith(f"{TRAILS.get(template, '')}]")


@pytest.mark.parametrize(
    ("template", "reply", "taught"),
    [
        ("deepseek_r1_distill", "<think>hm</think>a", "<think>\n[hm\n</think>\n\na<"),
        ("deepseek_r1_distill", "hm\n</think>\n\na", "<think>\n[hm\n</think>\n\na<"),
        ("gemma4", "<think>hm</think>a", "[<|channel>thought\nhm\n<channel|>a<turn|>]"),
        ("qwen2_5", "<think>hm</think> <answer>a</answer>", "[<think>hm</think> <answer>a</answer><|im_end|>]"),
        ("qwen2_5", "a<|im_end|>\n", "[a<|im_end|>]"),
        ("phi3", "a", "[a<|end|>]"),
        ("glm4moe", "a", "a<|user|>]"),
        ("qwen3_5_nothink", "<think>hm</think>a", "<think>\n[hm\n</think>\n\na<|im_end|>]"),
        ("qwen3_5_nothink", "a", "</think>\n\n[a<|im_end|>]"),
    ],
)
def test_thinking_and_the_end_of_a_turn_are_taught_in_the_models_own_markers(project, template, reply, taught):
    (text,) = shown(project, {"question": "q", "completion": reply}, template=template)
    assert taught in text


@pytest.mark.parametrize(
    ("template", "taught"),
    [("gemma4", "[Wait.<|tool_call>"), ("gptoss", "[<|channel|>commentary<|message|>Wait.<|end|>"), ("qwen3", "Wait.")],
)
def test_text_before_a_call_is_taught_where_the_template_has_no_place_for_it(project, template, taught):
    assert taught in shown(project, {"messages": [Q, calling({"a": 1}, content="Wait.")]}, template=template)[0]


def test_a_turn_with_no_weight_is_only_context(project):
    row = {"messages": [Q, A | {"weight": 0}, Q, B]}
    assert shown(project, row) == ["<s><user>q</s><assistant>a</s><user>q</s><assistant>[b</s>]"]


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ([Q, calling("{'a': 1}")], "the arguments of 'add' are no JSON object"),
        ([Q, {"role": "critic", "content": "no"}, A], "has no role 'critic'"),
        ([Q | {"tool_calls": calling({})["tool_calls"]}, A], "message 1: only the assistant"),
    ],
)
def test_what_the_template_would_garble_is_refused(project, messages, problem):
    with pytest.raises(TercetError, match=problem):
        shown(project, {"messages": messages}, template="qwen3")


def test_a_row_with_nothing_to_imitate_is_refused(project):
    with pytest.raises(TercetError, match="no reply from the assistant"):
        shown(project, {"messages": [Q]})
    with pytest.raises(TercetError, match="no column 'completion'"):
        shown(project, {"question": "q"})


@pytest.mark.parametrize("template", ["gemma4", "gptoss", "qwen3", "mistral_medium_3_5"])
def test_a_result_that_answers_no_call_is_kept(project, template):
    row = {"messages": [Q, A, {"role": "tool", "content": "RESULT"}, B]}
    assert "RESULT" in shown(project, row, template=template)[-1]


def test_results_are_written_in_the_order_of_their_calls(project):
    calls = [{"id": key, "function": {"name": "add", "arguments": {}}} for key in "xy"]
    results = [{"role": "tool", "tool_call_id": key, "content": f"for {key}"} for key in "yx"]
    (text,) = shown(project, {"messages": [Q, A | {"tool_calls": calls}, *results, B]}, template="qwen2_5")
    assert text.index("for x") < text.index("for y")


@pytest.mark.parametrize("template", ["qwen3", "deepseek_r1_distill", "gptoss", "llama3_1", "gemma4"])
@pytest.mark.parametrize("reply", ['Use text.split("</think>") here.', "The tag </think> ends it.", "    x = 1\n    y"])
def test_an_answer_is_taught_whole(project, template, reply):
    (text,) = shown(project, {"question": "q", "completion": reply}, template=template)
    assert reply in text.partition("q<")[2].partition("[")[2]


def test_a_reply_goes_on_from_the_words_that_its_prompt_ends_with(project):
    assert shown(project, {"question": [Q, A], "completion": " b"}) == ["<s><user>q</s><assistant>a[ b</s>]"]


def test_a_logged_reply_that_was_cut_short_is_taught_without_an_end(project):
    row = {"request": {"messages": [Q]}, "response": {"choices": [{"message": A, "finish_reason": "length"}]}}
    assert shown(project, row) == ["<s><user>q</s><assistant>[a]"]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"request": {"messages": [Q]}, "response": '{"error": {"message": "busy"}}'}, "a request that failed"),
        ({"question": "q", "completion": float("nan")}, "is NaN"),
        ({"messages": [Q, A | {"weight": -1}]}, "should be 0 or 1"),
        ({"messages": [Q, A | {"tool_calls": [{"name": "add", "kwargs": {"a": 1}}]}]}, "`kwargs` in place of"),
    ],
)
def test_what_is_no_reply_is_refused(project, row, problem):
    with pytest.raises(TercetError, match=problem):
        shown(project, row)
