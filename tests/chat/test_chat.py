import pytest

from support.models import BOS, save_tiny, tiny_model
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
