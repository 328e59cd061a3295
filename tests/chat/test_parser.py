import copy
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from trl import chat_template_utils

from support.agents import chat_with
from support.chats import ADD, UNKNOWN_CALLS
from support.families import FAMILIES, family_of, hermes
from support.projects import Project
from tercet.chat.call_formats import FORMATS, HERMES
from tercet.chat.messages import Call, ChatMessage
from tercet.chat.parser import MarkerParser, ParsedReply, Syntax
from tercet.chat.response_templates import TemplateParser
from tercet.chat.thinking import FAMILIES as THINKING
from tercet.chat.thinking import TAGS
from tercet.workflows.episodes import marked_text

JSON_CALL = hermes({"a": 1, "note": "7"})
ONE_OF_EACH = [
    *("qwen3", "qwen3_8", "glm5", "gemma4", "lfm2_2_5", "olmo3_instruct", "deepseekv3_v2", "deepseekv3_v5"),
    *("deepseekv4_1_flash", "mistral_medium_3_5", "gptoss", "muse_spark", "inkling", "llama3_1"),
]
RESPONSE_TEMPLATES = {"qwen3": "qwen3", "qwen3_8": "qwen3_5", "gemma4": "gemma4", "gptoss": "gptoss"}


@pytest.fixture(scope="module")
def chat_of(tmp_path_factory, model_folder):
    config = Project(tmp_path_factory.mktemp("project"), model_folder).config()
    chats = {}

    def make(name):
        """After a `+`, the tokenizer has a response template."""
        if name not in chats:
            chats[name] = chat = chat_with(config, name.removesuffix("+"))
            if name.endswith("+"):
                declared = getattr(chat_template_utils, f"{RESPONSE_TEMPLATES[name[:-1]]}_template")
                chat.tokenizer.response_template = copy.deepcopy(declared)
        return chats[name]

    return make


def prompt_of(chat, tools=(ADD,)):
    return chat.format.prompt([ChatMessage("user", "hi")], list(tools))


def read(chat, text, tools=(ADD,)):
    return chat.read(chat.encode_rendered(text), prompt_of(chat, tools), list(tools))


def parsed(syntax, pieces):
    parser = MarkerParser(syntax, [ADD], ParsedReply())
    for piece in pieces:
        parser.feed(piece)
    parser.feed("", last=True)
    return parser.reply.content, parser.reply.calls, parser.reply.reasoning, parser.reply.answer


@pytest.mark.parametrize(
    ("reply", "text", "calls"),
    [
        (f"Sure.\n{JSON_CALL}\n{JSON_CALL}\n", "Sure.", 2),
        (f"<think>{JSON_CALL}</think>", f"<think>{JSON_CALL}</think>", 0),
        (JSON_CALL[:-3], JSON_CALL[:-3], 0),
        (f"<tool_call>[1]</tool_call>{JSON_CALL}", "<tool_call>[1]</tool_call>", 1),
        (deep := f"<tool_call>{'[' * 2000}</tool_call>", deep, 0),
        ("a <tool \n", "a <tool \n", 0),
    ],
    ids=["two calls", "in thinking", "unclosed", "one of two malformed", "deep", "no call"],
)
def test_what_is_text_and_what_is_a_call(reply, text, calls):
    found = parsed(Syntax(calls=HERMES), [reply])
    assert (found[0], len(found[1])) == (text, calls)


def test_json_that_names_no_offered_tool_is_an_answer():
    assert parsed(Syntax(calls=FORMATS[-1]), ['{"name": "Ada"}'])[:2] == ('{"name": "Ada"}', [])


FRAGMENTS = sorted(
    {
        *(family.reply("", "hm", calls=[{"a": 1}]).removesuffix(family.end) for family in FAMILIES.values()),
        *(family.call({"a": 1}) for family in FAMILIES.values()),
        *(marker for family in FAMILIES.values() for marker in family.thinks),
        *("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<think>", "</think>", " ", "\n", "a", "{", " to="),
    }
)


@settings(derandomize=True, deadline=None, max_examples=400)
@given(
    st.sampled_from([TAGS, *THINKING.values()]),
    st.sampled_from(FORMATS),
    st.lists(st.sampled_from(FRAGMENTS), max_size=5).map("".join),
)
def test_a_streamed_reply_parses_as_the_whole_one_does_and_without_a_call_loses_nothing(thinking, format, reply):
    whole = parsed(Syntax(thinking, format), [reply])
    assert parsed(Syntax(thinking, format), reply) == whole
    assert whole[1] or thinking != TAGS or whole[0] == reply


@pytest.mark.parametrize("name", [*ONE_OF_EACH, *(f"{name}+" for name in RESPONSE_TEMPLATES)])
def test_rewards_get_thinking_between_think_tags_whatever_the_models_markers(chat_of, name):
    chat, family = chat_of(name), family_of(name)
    if not chat.format.allows_thinking:
        chat = copy.copy(chat)
        chat.format = chat.thinking_format
    text = family.reply(prompt_of(chat, ()), "Not 5", "6")
    for sampled, expected in [(text, "<think>Not5</think>6"), (text[: text.index("Not 5") + 5], "<think>Not5")]:
        reply = read(chat, sampled, tools=())
        message = {"content": reply.content, "reasoning_content": reply.reasoning}
        assert "".join(marked_text(message).split()) == expected
        assert (reply.reasoning, reply.answer) == ("Not 5", expected.partition("</think>")[2])


@pytest.mark.parametrize("name", ["qwen3", "qwen3+", "qwen3_8", "qwen3_8+"])
def test_content_with_think_tags_is_exactly_what_was_sampled(chat_of, name):
    text = "<think>\n" * ("_8" not in name) + "hm\n</think>\n\n <answer>6</answer>\n"
    assert read(chat_of(name), text + "<|im_end|>").content == text


@pytest.mark.parametrize("name", [*ONE_OF_EACH, *(f"{name}+" for name in RESPONSE_TEMPLATES)])
def test_an_argument_may_quote_the_markers_that_end_a_call(chat_of, name):
    chat, family = chat_of(name), family_of(name)
    closing = family.calls.replace("{}", family.call({"a": 1})).rpartition("1")[2]
    note = " or ".join(["a", *re.findall(r"<[^<>]*>", closing), "</tool_call>", "[TOOL_CALLS]", "b"])
    prompt = prompt_of(chat)
    text = family.reply(prompt, "hm", calls=[{"note": note}])
    if chat.format.syntax.thinking.is_closed_by(prompt):
        text = text.partition("</think>")[2]
    assert read(chat, text).calls == [Call("add", {"note": note})]


def tool_with(schema, **more):
    return {"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": schema}, **more}}}


@pytest.mark.parametrize("name", ["qwen3_8", "qwen3_8+", "glm5"])
@pytest.mark.parametrize(
    ("tool", "text", "value"),
    [
        (tool_with({"enum": ["2024", "2025"]}), "2024", "2024"),
        (tool_with({"enum": [2024, 2025]}), "2024", 2024),
        (tool_with({"const": "1.10"}), "1.10", "1.10"),
        (tool_with({"oneOf": [{"type": "string"}, {"type": "null"}]}), "2024", "2024"),
        (tool_with({"anyOf": [{"type": "string"}, {"type": "null"}]}), "null", None),
        (tool_with({"anyOf": [{"type": "string"}, {"type": "array"}]}), "2024", "2024"),
        (tool_with({"allOf": [{"$ref": "#/$defs/Y"}]}, **{"$defs": {"Y": {"type": "string"}}}), "true", "true"),
        (tool_with({"$ref": "#/$defs/Y"}, **{"$defs": {"Y": {"$ref": "#/$defs/Y"}}}), "2024", 2024),
        (tool_with({"type": "array", "items": {"type": "string"}}), "['a', None]", ["a", None]),
        (tool_with({"type": "boolean"}), "True", True),
        (tool_with({"type": "string"}), '{"a": 1}', '{"a": 1}'),
    ],
)
def test_a_bare_argument_has_the_type_that_its_schema_says(chat_of, name, tool, text, value):
    chat = chat_of(name)
    reply = read(chat, family_of(name).reply(prompt_of(chat, [tool]), "hm", calls=[{"a": text}]), [tool])
    assert reply.calls == [Call("add", {"a": value})] and type(reply.calls[0].arguments["a"]) is type(value)


@pytest.mark.parametrize("name", ["qwen3+", "gptoss+"])
@pytest.mark.parametrize("text", ["<tool_call>[1, </tool_call> hm", "no format at all"])
def test_what_fits_no_response_template_is_text(chat_of, name, text):
    chat = chat_of(name)
    assert isinstance(chat.format.parser(prompt_of(chat), [ADD]), TemplateParser)
    assert read(chat, text).content == text


def test_a_response_template_reads_a_format_that_tercet_does_not_know(tmp_path, model_folder):
    chat = chat_with(Project(tmp_path, model_folder).config(), UNKNOWN_CALLS)
    call = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    chat.tokenizer.response_template = {
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {
            "thinking": {"open": "HMM", "close": "AHA"},
            "tool_calls": {
                "open_pattern": r"RUN (?P<name>\w+) WITH ",
                "close": " OK",
                "content": "json",
                "repeats": True,
                "transform": call,
            },
            "content": {"close": "<|im_end|>"},
        },
    }
    text = 'HMM Not 5 AHA Wait. RUN add WITH {"a": 1} OK<|im_end|>'
    streamed = chat.format.parser(prompt_of(chat), [ADD])
    for character in text:
        streamed.feed(character)
    streamed.feed("", last=True)
    for reply in (read(chat, text), streamed.reply):
        assert (reply.reasoning, reply.answer, reply.calls) == ("Not 5", "Wait.", [Call("add", {"a": 1})])


def test_thinking_markers_of_an_unknown_family_are_learned_from_its_template(chat_of):
    thinking = "{% if m.reasoning_content %}<|hm|>{{ m.reasoning_content }}<|aha|>{% endif %}{{ m.content }}"
    chat = chat_of(UNKNOWN_CALLS.replace("{{ m.content }}", thinking))
    assert read(chat, "<|hm|>Not 5<|aha|>6<|im_end|>", tools=()).content == "<think>Not 5</think>6"


def test_a_call_in_pythons_style_may_have_names_and_line_breaks_that_python_may_not(chat_of):
    text = "<|tool_call_start|>[fs.read-file(from='a=(\nb', file-path={'k':-1})]<|tool_call_end|>"
    assert read(chat_of("lfm2_2_5"), text).calls == [Call("fs.read-file", {"from": "a=(\nb", "file-path": {"k": -1}})]
