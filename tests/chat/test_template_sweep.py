"""Every original chat template in TRL, through a system prompt, thinking, two tool calls and a second user turn."""

import itertools
import json

import pytest

from support.agents import Agent, chat_with
from support.chats import ADD, original_templates
from support.families import family_of
from support.projects import Project
from tercet.chat import demonstrations
from tercet.chat.messages import Call
from tercet.chat.rehearsal import rehearse
from tercet.data.tasks import Demonstration

ARGUMENTS = [{"a": 1, "note": "7"}, {"a": 2.5, "note": "two words"}]
CALLS = [Call("add", arguments) for arguments in ARGUMENTS]
OPENING = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is 1 + 5?"}]
# These templates leave thinking out of the history even while tools are being called.
FORGETFUL = {
    *("deepseek_r1_distill", "deepseek_r1_distill_v2", "deepseekv3", "deepseekv3_v2", "deepseekv3_v5", "deepseekv3_v6"),
    *("gemma4_v2", "gemma4_v6", "llama3_1", "llama3_2"),
}


@pytest.fixture(scope="module", params=original_templates())
def name(request):
    return request.param


@pytest.fixture(scope="module")
def config(tmp_path_factory, model_folder):
    project = Project(tmp_path_factory.mktemp("project"), model_folder)
    return project.config("model.chat_template_kwargs={enable_thinking: true, thinking: true}")


@pytest.fixture(scope="module")
def chat(config, name):
    return chat_with(config, name)


def test_all_of_trls_templates_are_swept():
    assert len(original_templates()) >= 103


def test_calls_parse_back_and_ids_survive_or_a_new_sequence_starts(chat, name):
    family, agent = family_of(name), Agent(chat)
    agent.messages = list(OPENING)
    assert all(text in agent.conversation().text for text in ("Be brief.", "What is 1 + 5?", "Adds."))

    def say(**parts):
        """Sample a reply in which "hello" has two tokens, where the tokenizer would choose one."""
        before, after = family.reply(agent.conversation().text, "Not 5, hello", **parts).split("hello")
        so_far = agent.hear(before + "he", "llo" + after)
        assert agent.reply.reasoning == "Not 5, hello" and agent.reply.answer == parts.get("answer", "")
        assert so_far[-1] in chat.format.end_tokens and not chat.format.end_tokens & {*agent.reader.reply.tokens[:-1]}
        return so_far

    def goes_on_from(so_far):
        """Whether the ids survive. If not, the prompt is the template's own."""
        prompt = agent.prompt()
        assert prompt[: len(so_far)] == so_far or agent.text(prompt) == agent.conversation().text
        return prompt[: len(so_far)] == so_far

    called = []
    for arguments in [ARGUMENTS] if family.between_calls is not None else [ARGUMENTS[:1], ARGUMENTS[1:]]:
        so_far = say(calls=arguments)
        for call in agent.reply.calls:
            called.append(call)
            agent.tell("tool", f"result {len(called)}", tool_call_id=call.id)
        assert goes_on_from(so_far) == (name not in FORGETFUL)
    assert called == CALLS

    so_far = say(answer="It is 6.")
    agent.tell("user", "Are you sure?")
    goes_on_from(so_far)
    text = agent.text(agent.prompt())
    assert [text.count(part) for part in ("result 1", "result 2", "two words", "It is 6.", "Are you sure?")] == [1] * 5


def test_an_sft_row_teaches_what_sampling_would_have_to_produce(chat, name):
    calls = [{"function": {"name": "add", "arguments": json.dumps(arguments)}} for arguments in ARGUMENTS]
    results = [{"role": "tool", "content": f"result {number}"} for number in (1, 2)]
    messages = [
        *OPENING,
        {"role": "assistant", "content": None, "reasoning_content": "Not 5", "tool_calls": calls},
        *results,
        {"role": "assistant", "content": "<think>\nSo 6\n</think>\n\nIt is 6."},
        {"role": "user", "content": "Are you sure?"},
        {"role": "assistant", "content": "Yes."},
    ]
    lesson = demonstrations.lesson_of(chat, Demonstration("", {"demonstration": messages}, [ADD]), None)
    assert not lesson.warnings

    agent, heard = Agent(chat), []
    agent.messages = list(OPENING)
    for experience in lesson.experiences:
        tokens, start = experience.tokens.tolist(), 0
        for has_loss, stretch in itertools.groupby(experience.mask):
            end = start + len(list(stretch))
            if has_loss:
                assert agent.hear(agent.text(tokens[start:end])) == tokens[:end]
                assert [token in chat.format.end_tokens for token in tokens[start:end]].index(True) == end - start - 1
                heard.append(agent.reply)
                for call in agent.reply.calls:
                    agent.tell("tool", results.pop(0)["content"], tool_call_id=call.id)
                if not agent.reply.calls:
                    agent.tell("user", "Are you sure?")
            start = end
    assert [call for reply in heard for call in reply.calls] == CALLS
    assert [reply.reasoning for reply in heard if reply.reasoning] == ["Not 5", "So 6"]
    assert [reply.answer.strip() for reply in heard if not reply.calls] == ["It is 6.", "Yes."]


def test_check_accepts_the_template(chat):
    rehearse(chat, [ADD], has_turns=True)
