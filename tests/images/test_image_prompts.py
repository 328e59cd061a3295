"""Prompts with images have the tokens that the model's own processor gives them."""

import json
import shutil

import pytest
import transformers

from support.vision import IMAGE_TOKEN, SEEING, as_url, image_part, picture, seeing_processor, text_part
from tercet.chat.continuation import PastTurn, next_prompt
from tercet.chat.demonstrations import to_group
from tercet.chat.messages import IMAGE, read_messages
from tercet.chat.renderer import Chat
from tercet.data.tasks import Demonstration
from tercet.errors import TercetError
from tercet.images.pictures import decode, digest_of
from tercet.net.rpc import RefusedError
from tercet.records import wire
from tercet_explorer.apis.openai import ChatRequest
from tercet_explorer.engine.vllm.image_prompts import ImagePrompts

A, B = picture(1), picture(2, (16, 48))
ASKED = {"role": "user", "content": [image_part(A), text_part("what?")]}
ANSWERED = {"role": "assistant", "content": "hello"}
ASKED_AGAIN = {"role": "user", "content": [text_part("and\n"), image_part(B), image_part(A), text_part("\nthese?")]}


@pytest.fixture
def chat_of(project, seeing_folder):
    def make(name="gemma3", *overrides):
        config = project.config(f"model.path={seeing_folder(name)}", *overrides)
        return Chat(config, config.model.path)

    return make


@pytest.mark.parametrize("name", SEEING)
def test_a_conversation_has_the_processors_tokens(chat_of, name):
    chat, processor = chat_of(name), seeing_processor(name)
    processor.tokenizer = chat.tokenizer
    rendered = chat.render([ASKED, ANSWERED, ASKED_AGAIN])
    expected = processor.apply_chat_template([ASKED, ANSWERED, ASKED_AGAIN], add_generation_prompt=True, tokenize=True)
    assert rendered.tokens == list(expected[0])
    assert [image.digest for image in rendered.images] == [digest_of(data) for data in (A, B, A)]
    positions = [int(place) for image in rendered.images for place in image.positions(rendered.tokens)]
    assert positions == [place for place, token in enumerate(rendered.tokens) if token == IMAGE_TOKEN]
    for image in rendered.images:
        assert (chat.vision.processor.inputs(image.data)["input_ids"] == IMAGE_TOKEN).sum() == image.count


@pytest.mark.parametrize("name", SEEING)
def test_text_that_spells_an_image_stays_text(chat_of, name):
    chat = chat_of(name)
    spelled = chat.vision.processor.marker + chat.decode([IMAGE_TOKEN], special=True)
    messages = [{"role": "user", "content": [text_part(spelled + IMAGE), image_part(A)]}]
    rendered = chat.render([*messages, {"role": "assistant", "content": spelled}, {"role": "user", "content": spelled}])
    (image,) = rendered.images
    assert rendered.tokens.count(IMAGE_TOKEN) == image.count and chat.decode(rendered.tokens).count(spelled) == 3


@pytest.mark.parametrize("name", SEEING)
def test_vllm_gets_the_prompt_as_it_was_before_the_processor(chat_of, project, seeing_folder, name):
    chat, messages = chat_of(name), [ASKED, ANSWERED, ASKED_AGAIN]
    rendered = chat.render(messages)
    prompt = ImagePrompts(project.config(f"model.path={seeing_folder(name)}").model).of(
        rendered.tokens, rendered.images
    )
    assert prompt.marked == chat.encode_rendered(chat.format.template.prompt(read_messages(messages), []))


def test_sampled_ids_are_reused_unless_the_model_sampled_a_placeholder(chat_of):
    chat = chat_of()
    first, messages = chat.render([ASKED]), read_messages([ASKED, ANSWERED, ASKED_AGAIN])
    text, images = chat.format.prompt(messages, []), chat.format.images_of(messages)
    by_letter = [*chat.tokenizer.convert_tokens_to_ids(list("hello")), chat.tokenizer.eos_token_id]
    tokens = next_prompt(chat, text, [], PastTurn(first.text, first.tokens, by_letter), images)
    assert tokens[: len(first.tokens) + 6] == first.tokens + by_letter
    assert chat.vision.placed(tokens, images)[0] == first.images[0]
    tokens = next_prompt(chat, text, [], PastTurn(first.text, first.tokens, [IMAGE_TOKEN, *by_letter]), images)
    assert tokens == chat.encode_rendered(text)


def test_a_taught_conversation_is_one_sequence_with_all_its_images(chat_of):
    row = Demonstration("", {"demonstration": [ASKED, ANSWERED, ASKED_AGAIN, ANSWERED]}, [])
    group = to_group(chat_of("idefics3"), None, row, None)
    group.id = "a"
    (experience,) = wire.decode_group(wire.encode_group(group)).experiences
    assert len(experience.images) == 3 and experience.mask.sum() == 2 * 4


def test_an_image_from_a_tool_goes_to_the_user_if_the_template_writes_results_as_text(chat_of, project):
    template = seeing_processor("gemma3").chat_template.replace(
        "{% if message.content is string %}{{ message.content }}",
        "{% if message.content is string or message.role == 'tool' %}{{ message.content }}{{ message.tool_calls }}",
    )
    project.write("own.jinja", template)
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "zoom", "arguments": {}}}]}
    result = {"role": "tool", "content": [text_part("zoomed"), image_part(B)]}
    chat = chat_of("gemma3", "model.chat_template=own.jinja")
    rendered = chat.render([ASKED, call, result])
    assert "<tool>\nzoomed</s><user>\n\n\n<start_of_image>" in rendered.text and len(rendered.images) == 2


def test_processor_kwargs_reach_the_processor_and_a_wrong_one_is_named(chat_of):
    assert chat_of("idefics3").render([ASKED]).images[0].count == 20
    assert (
        chat_of("idefics3", "model.processor_kwargs={do_image_splitting: false}").render([ASKED]).images[0].count == 4
    )
    with pytest.raises(TercetError, match=r"no `do_image_spliting`. Did you mean 'do_image_splitting'"):
        chat_of("idefics3", "model.processor_kwargs={do_image_spliting: false}").render([ASKED])


def test_a_template_may_live_with_the_processor_and_both_are_saved(project, seeing_folder, tmp_path):
    folder = shutil.copytree(seeing_folder(), tmp_path / "older")
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    Chat(project.config(f"model.path={folder}"), folder).save(tmp_path / "saved")
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "saved")
    assert processor.chat_template == template
    assert processor(images=[decode(A)], text="<start_of_image>")["input_ids"][0].count(IMAGE_TOKEN) == 4


def test_a_text_model_and_the_assistant_refuse_images(project, chat_of):
    config = project.config()
    with pytest.raises(TercetError, match="reads only text"):
        Chat(config, config.model.path).render([ASKED])
    with pytest.raises(TercetError, match="message 2: the assistant's messages cannot have images"):
        chat_of().render([ASKED, ASKED | {"role": "assistant"}])


def test_a_request_with_images_beside_its_content_is_refused():
    def query(images):
        return ChatRequest(messages=[{"role": "user", "content": "what?", "images": images}]).as_query()

    with pytest.raises(RefusedError, match="message 1: its `images` field is not read here"):
        query([as_url(A)])
    assert query([]).messages[0].content == query(None).messages[0].content == "what?"
