"""Whatever a request holds, it is read, or refused with an error that becomes the caller's status."""

import json
from contextlib import closing, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.agents import chat_with
from support.chats import ADD
from support.fuzzing import BRIEF, JSON_VALUES, with_faults, with_wrong_bytes
from support.models import save_tiny
from support.projects import Project
from tercet.errors import TercetError
from tercet.net.rpc import RefusedError
from tercet.records import wire
from tercet.v1.episodes_pb2 import FeedbackRequest
from tercet.v1.explorer_pb2 import GenerateRequest
from tercet_explorer import generation
from tercet_explorer.apis import bodies, feedback, openai
from tercet_explorer.engine.base import LengthLimitError
from tercet_explorer.engine.bounded_chat import BoundedChat
from tercet_explorer.serve.conversations import Conversation

CONTEXT = 4096
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
MESSAGES = [
    {"role": "system", "content": "Be brief.", "name": "rules"},
    {"role": "user", "content": [{"type": "text", "text": "1 + 1?"}]},
    {"role": "assistant", "content": None, "reasoning_content": "Add them.", "tool_calls": [CALL]},
    {"role": "tool", "content": "2", "tool_call_id": "1"},
    {"role": "assistant", "content": [{"type": "tool_use", "id": "2", "name": "add", "input": {"a": 2}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "2", "content": "3"}]},
]
CHAT = {"messages": MESSAGES, "tools": [ADD], "n": 2, "stop": ["a"], "stream_options": {"include_usage": True}}
TEXT = {"prompt": [[1, 2]], "logprobs": 1, "seed": 1, "temperature": 1, "max_tokens": 1, "logit_bias": {}}
ROW = {"prompt": MESSAGES[:2], "replies": {"demonstration": MESSAGES[2:3]}, "system": None, "tools": [ADD]}
FEEDBACK = {"reward": 1, "msg_ids": ["a", "b:1"], "task_id": 1, "run_id": "a"}
VALUES = JSON_VALUES | st.sampled_from(["\ud800", "{}", '"{}"', "[[]]", "<|im_end|>", "</think>", 10**400])
# Once a request is parsed, the explorer answers these too with INVALID_ARGUMENT or OUT_OF_RANGE.
REFUSALS = (RefusedError, ValueError, TercetError)


def faulty(valid):
    return with_faults(valid, VALUES).map(json.dumps).map(str.encode) | with_wrong_bytes(json.dumps(valid).encode())


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    with closing(Project(tmp_path_factory.mktemp("project"), save_tiny(tmp_path_factory.mktemp("model")))) as project:
        return project.config()


@pytest.fixture(scope="module")
def chat(config):
    return chat_with(config, "qwen3")


def test_the_requests_that_are_given_faults_are_valid(chat):
    assert Conversation(chat, openai.parse_chat(json.dumps(CHAT)).as_query()).prompt_tokens(None)
    assert openai.parse_text(json.dumps(TEXT)).as_query().prompt == [1, 2]
    assert wire.decode_group(generation._demonstrated(chat, CONTEXT, json.dumps(ROW))).experiences
    assert bodies.parse(feedback.Feedback, json.dumps(FEEDBACK)).task_id == "1"


@BRIEF
@given(faulty(CHAT) | faulty(TEXT))
def test_a_faulty_completion_request(chat, body):
    try:
        query = openai.parse_either(body).as_query()
    except RefusedError as error:
        assert str(error).encode()
        return
    if query.prompt is None:
        with suppress(*REFUSALS):
            conversation = Conversation(chat, query)
            conversation.parser().feed('<tool_call>{"name": "add", "arguments": {"a": "1"}}</tool_call>', last=True)
            assert conversation.prompt_tokens(None)


@BRIEF
@given(with_faults({"messages": MESSAGES, "tools": [ADD]}, VALUES))
def test_a_faulty_prompt_to_generate(chat, given):
    request = GenerateRequest(
        messages_json=json.dumps(given.get("messages")), tools_json=json.dumps(given.get("tools"))
    )
    with suppress(*REFUSALS):
        assert generation._rendered(chat, CONTEXT, request).tokens


@BRIEF
@given(with_faults(ROW, VALUES))
def test_a_faulty_row_to_tokenize(chat, row):
    with suppress(*REFUSALS):
        assert generation._demonstrated(chat, CONTEXT, json.dumps(row))


@BRIEF
@given(faulty(FEEDBACK))
def test_faulty_feedback(body):
    with suppress(RefusedError):
        assert FeedbackRequest(**bodies.parse(feedback.Feedback, body).model_dump()).HasField("reward")


@pytest.mark.parametrize("spelling", ["{}", "\\u007b}"])
def test_objects_inside_a_calls_arguments_count(spelling):
    arguments = json.dumps('{"a": [' + ",".join(["{}"] * 200_000) + "]}").replace("{}", spelling)
    call = {"function": {"name": "add", "arguments": arguments}}
    with pytest.raises(RefusedError, match="tool calls is too large"):
        openai.parse_chat(json.dumps({"messages": [{"role": "assistant", "tool_calls": [call]}]}))


def test_the_documented_numbers_of_messages_and_tools_fit_together():
    messages = [{"role": "user", "content": [{"type": "text", "text": "[{"}]}] * openai.MAX_MESSAGES
    body = json.dumps({"messages": messages, "tools": [ADD] * openai.MAX_TOOLS}, separators=(",", ":"))
    assert len(openai.parse_chat(body).as_query().messages) == openai.MAX_MESSAGES


def test_a_long_text_is_refused_only_if_it_cannot_fit(config):
    chat = BoundedChat(config, config.model.path)
    chat.tokenizer.add_tokens(["a" * 100])
    chat.context = 1000
    assert len(chat.encode_rendered("a" * 99_000)) == 990
    for encode in (chat.encode_rendered, chat.encode_raw):
        with pytest.raises(LengthLimitError, match="99,000 characters"):
            encode("b" * 99_000)
