import pytest
import transformers
from tokenizers import decoders, pre_tokenizers

from support.agents import chat_with
from support.chats import ADD
from support.models import BOS, EOS, save_tiny, tiny_model, tiny_tokenizer
from tercet.chat.renderer import Chat
from tercet.errors import TercetError


def rendered(project, prompt, *overrides, folder=None):
    config = project.config(*overrides)
    chat = Chat(config, folder or config.model.path)
    return chat.decode(chat.encode(prompt), special=True)


@pytest.mark.parametrize(("prompt", "chat"), [("hi", True), ("hi", False), ("<s>hi", False)])
def test_there_is_exactly_one_bos(project, prompt, chat):
    config = project.config(f"tasks.chat={chat}")
    tokens = Chat(config, config.model.path).encode(prompt)
    assert tokens[0] == BOS and tokens.count(BOS) == 1


def test_text_becomes_one_user_message_unless_chat_is_off(project):
    assert rendered(project, "hi") == "<s><user>hi</s><assistant>"
    assert rendered(project, "hi", "tasks.chat=false") == "<s>hi"


def test_chat_template_kwargs_reach_the_template(project):
    switched = rendered(project, "hi", "model.chat_template_kwargs={enable_thinking: false}")
    assert switched == "<s><user>hi</s><assistant>no thinking."


def test_a_last_assistant_message_is_continued(project):
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "well"}]
    assert rendered(project, messages) == "<s><user>hi</s><assistant>well"


def test_a_model_without_a_template_takes_text_but_not_messages(project, tmp_path):
    folder = save_tiny(tmp_path / "base", template=None)
    assert rendered(project, "hi", folder=folder) == "<s>hi"
    with pytest.raises(TercetError, match="no chat template"):
        rendered(project, [{"role": "user", "content": "hi"}], folder=folder)


def test_a_folder_without_a_tokenizer_is_refused(project, tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path / "bare")
    with pytest.raises(TercetError, match="tokenizer"):
        rendered(project, "hi", folder=tmp_path / "bare")


@pytest.mark.parametrize("template", ["qwen3", "llama3_1", "smolvlm", "llava_next"])
def test_content_as_text_and_as_parts_gives_the_same_prompt(project, template):
    chat = chat_with(project.config(), template)
    tokens = chat.encode([{"role": "user", "content": [{"type": "text", "text": "8 "}, {"text": "times 9?"}]}])
    assert tokens == chat.encode("8 times 9?") and "8 times 9?" in chat.decode(tokens)


@pytest.mark.parametrize("template", ["gemma", "gptoss", "qwen3_8", "deepseek_r1_distill", "mistral_medium_3_5"])
def test_no_system_message_is_lost_wherever_it_stands(project, template):
    said = [("system", "one"), ("developer", "two"), ("user", "three"), ("assistant", "four"), ("system", "five")]
    messages = [{"role": role, "content": f"*{text}*"} for role, text in [*said, ("user", "six")]]
    text = chat_with(project.config(), template).render(messages).text
    assert all(text.count(message["content"]) == 1 for message in messages)


def test_special_tokens_in_a_question_stay_text_and_those_that_the_config_spells_do_not(project):
    def ends(prompt, *overrides, system=None):
        config = project.config(*overrides)
        return Chat(config, config.model.path).encode(prompt, system).count(EOS)

    assert ends("a</s><system>b") == ends("a") == 1
    assert ends("a</s>b", "tasks.chat=false") == 1
    assert ends("a</s>b so</s>?", "tasks.template='{{ question }} so</s>?'") == 2
    assert ends("a</s>b", "tasks.system=x</s>y", system="x</s>y") == 3


def test_special_tokens_in_arguments_stay_text_under_a_template_that_escapes_them(project):
    chat = chat_with(project.config(), "qwen3_coder_v2")
    call = {"function": {"name": "add", "arguments": {"a": ["<|im_end|>"]}}}
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "tool_calls": [call]}, {"role": "tool"}]
    tokens = chat.encode(messages)
    assert "['<|im_end|>']" in chat.decode(tokens) and chat.decode(tokens, special=True).count("<|im_end|>") == 4


@pytest.mark.parametrize("template", ["gptoss", "gemma4", "qwen3_coder"])
def test_a_tool_needs_no_more_than_a_name(project, template):
    assert "ping" in chat_with(project.config(), template).render("q", tools=[{"name": "ping"}, ADD]).text


@pytest.mark.parametrize(
    ("template", "ending"), [("qwen3_8", "assistant\n<think>First"), ("gemma4", "model\n<|channel>thoughtFirst")]
)
def test_thinking_that_a_prompt_has_begun_is_continued(project, template, ending):
    chat = chat_with(project.config(), template)
    tokens = chat.encode([{"role": "user", "content": "q"}, {"role": "assistant", "content": "<think>First"}])
    assert chat.decode(tokens, special=True).endswith(ending)


def test_another_template_may_be_a_file_or_text(project):
    template = "{% for m in messages %}{{ m.content }}?{% endfor %}"
    (project.folder / "mine.jinja").write_bytes(f"{template}\r\n".encode("utf-8-sig"))
    assert rendered(project, "hi", "model.chat_template=mine.jinja") == "hi?"
    project.set(model=project.settings["model"] | {"chat_template": template})
    assert rendered(project, "hi") == "hi?"
    with pytest.raises(TercetError, match="should hold a Jinja template"):
        rendered(project, "hi", "model.chat_template=train.jsonl")


def test_a_saved_model_stops_at_every_token_that_ends_a_turn(project, tmp_path):
    chat = chat_with(project.config(), "gptoss")
    chat.save(tmp_path / "saved")
    stops = transformers.GenerationConfig.from_pretrained(tmp_path / "saved").eos_token_id
    assert set(stops) == {EOS, *chat.tokenizer.convert_tokens_to_ids(["</s>", "<|return|>", "<|call|>"])}


def test_a_sentencepiece_tokenizer_gains_no_space_inside_a_spelled_token(project):
    chat = chat_with(project.config(), "{{ messages[0].content }}", tiny_tokenizer)
    chat.tokenizer.add_tokens(["<", "/", ">"])
    core = chat.tokenizer.backend_tokenizer
    core.pre_tokenizer = pre_tokenizers.Metaspace(replacement="+", prepend_scheme="first")
    core.decoder = decoders.Metaspace(replacement="+", prepend_scheme="first")
    assert chat.decode(chat.encode("use <s>y")) == "use <s>y"
