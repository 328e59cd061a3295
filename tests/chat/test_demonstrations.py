import pytest

from support.chats import byte_tokenizer, real_template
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
        chat.tokenizer = byte_tokenizer(real_template(template))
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


def test_a_row_with_nothing_to_imitate_is_refused(project):
    with pytest.raises(TercetError, match="no reply from the assistant"):
        shown(project, {"messages": [Q]})
    with pytest.raises(TercetError, match="no column 'completion'"):
        shown(project, {"question": "q"})
