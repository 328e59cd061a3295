"""What `tercet check` says of a chat format, and of what rows would lose in it."""

import pytest

from support.chats import ADD, UNKNOWN_CALLS, real_template
from tercet.errors import TercetError
from tercet.tools.check import check_project

Q, A = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
CALLING = A | {"tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]}
WITH_TOOLS = ("rollout.workflow=tools", "rollout.workflow_args.tools=[tools.py:multiply]")


@pytest.fixture
def check(project):
    project.write("tools.py", "def multiply(a: int):\n    'takes a number'")

    def run(*overrides, rows=None, template=None):
        if rows:
            project.write_tasks("train.jsonl", rows)
        if template:
            project.write("mine.jinja", template if "{" in template else real_template(template))
            overrides = (*overrides, "model.chat_template=mine.jinja")
        lines = []
        warnings = check_project(project.config(*overrides), lines.append)
        return "\n".join(lines), [warning for warning in warnings if "positions" not in warning]

    return run


def test_prompts_are_shown_with_the_workflows_tools_or_the_rows(check):
    shown, warnings = check(*WITH_TOOLS)
    assert "multiply" in shown and "takes a number" in shown and not warnings
    shown, warnings = check(rows=[{"question": "q", "tools": [ADD]}])
    assert "add" in shown and "function" in shown and not warnings


def test_a_format_that_cannot_be_read_is_refused_by_name_where_tools_are_certain(check):
    assert "Tool calls cannot be read" in check(template=UNKNOWN_CALLS)[0]
    with pytest.raises(TercetError, match=r"mine\.jinja cannot be used for this run.*cannot parse"):
        check(*WITH_TOOLS, template=UNKNOWN_CALLS)
    (warning,) = check("mode=serve", template=UNKNOWN_CALLS)[1]
    assert "will fail an agent" in warning


@pytest.mark.parametrize(
    ("template", "problem"),
    [("{{ messages[0].role }}", "leaves out the text"), ("{% for m in messages %}", "refused the prompt")],
)
def test_a_template_that_loses_the_question_is_refused(check, template, problem):
    with pytest.raises(TercetError, match=problem):
        check(template=template)


@pytest.mark.parametrize(
    ("row", "template", "overrides", "named"),
    [
        ({"messages": [Q, A], "thinking": "all of it"}, None, (), "the column 'thinking' is not used"),
        ({"messages": [Q, A | {"mood": "calm"}]}, None, (), "the field `mood` of the assistant's messages"),
        ({"messages": [Q | {"name": "ada"}, A]}, None, (), "the field `name` of the user's"),
        ({"messages": [Q, A | {"content": "<think>so far"}]}, "qwen3", (), "has no answer"),
        ({"messages": [Q, CALLING]}, UNKNOWN_CALLS, (), "cannot be read back"),
        (
            {"messages": [Q, A | {"content": "<tool_call>{}"}], "tools": [ADD]},
            "qwen3_coder",
            (),
            "Put it in `tool_calls`",
        ),
        ({"messages": [Q, CALLING]}, "llama3_1", (), "the text beside a tool call is left out"),
        ({"question": [Q, A | {"reasoning": "hm"}, Q], "completion": "a"}, "qwen3", (), "the reasoning of turns"),
        ({"messages": [Q, A | {"reasoning": "hm"}]}, "qwen3_5_nothink", (), "They are taught with it on"),
        (
            {"messages": [Q, A | {"reasoning": "hm"}]},
            "qwen3",
            ("model.chat_template_kwargs={enable_thinking: false}",),
            "the reasoning is left out",
        ),
    ],
)
def test_what_a_row_would_lose_is_named(check, row, template, overrides, named):
    rows = [{"messages": [Q, A], "id": 1}, row, row]
    (warning,) = check("algorithm.name=sft", *overrides, rows=rows, template=template)[1]
    assert named in warning and "train.jsonl, line 2 and 1 more: " in warning


def test_a_field_that_the_template_writes_or_that_is_empty_is_not_named(check):
    system = {"role": "system", "content": "s", "functions": "f"}
    rows = [{"messages": [system, Q, A | {"annotations": [], "refusal": None}]}]
    assert check("algorithm.name=sft", rows=rows, template="olmo3_think")[1] == []


@pytest.mark.parametrize(
    ("row", "overrides", "named"),
    [
        ({"chosen": [Q, A], "rejected": [Q, A]}, ["algorithm.name=dpo"], "are the same"),
        ({"chosen": [Q, A], "rejected": [Q | {"content": "r"}, A]}, ["algorithm.name=dpo"], "not answer one question"),
        ({"messages": [Q, A]}, ["algorithm.name=sft", "rewards=[]", "eval.path=train.jsonl"], "not held out"),
        ({"messages": [Q, A]}, ["algorithm.name=sft", "tasks.template='so {{ prompt }}'"], "is not applied"),
        ({"question": "q"}, ["model.chat_template_kwargs={enable_thinkng: false}"], "Did you mean 'enable_thinking'"),
    ],
)
def test_likely_mistakes_are_named(check, row, overrides, named):
    (warning,) = check(*overrides, rows=[row])[1]
    assert named in warning


def test_switching_thinking_off_is_named_only_where_the_template_thinks_regardless(check):
    off = "model.chat_template_kwargs={enable_thinking: false}"
    assert check(off, template="smollm2")[1] == []
    assert "has no `enable_thinking`" in check(off, template="deepseek_r1_distill")[1][0]


def test_a_malformed_call_is_found_in_any_row(check, monkeypatch):
    monkeypatch.setattr("tercet.tools.check.MEASURED", 2)
    broken = A | {"tool_calls": [{"function": {"name": "add", "arguments": '{"a": '}}]}
    with pytest.raises(TercetError, match="line 4: the arguments of 'add'"):
        check("algorithm.name=sft", rows=[{"messages": [Q, A]}] * 3 + [{"messages": [Q, broken]}])
