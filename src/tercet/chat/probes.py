"""The messages that a chat template is tried with. No template has any of their texts of its own."""

from typing import Any

from tercet.chat.messages import IMAGE, Call, ChatMessage
from tercet.images.pictures import Picture

_KEY = "probe_key"

TOOL: dict[str, Any] = {
    "type": "function",
    "function": {
        "name": "probe_name",
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {_KEY: {"type": "string", "description": "A key."}}},
    },
}
CALL = Call("probe_name", {_KEY: "probe_value"}, "call_probe_first")
SECOND_CALL = Call("probe_name", {_KEY: "probe_other"}, "call_probe_second")

RULE = ChatMessage("system", "probe_rule")
LATER_RULE = ChatMessage("system", "probe_reminder")
QUESTION = ChatMessage("user", "probe_question")
FOLLOW_UP = ChatMessage("user", "probe_follow_up")
ANSWER = ChatMessage("assistant", "probe_answer")
THOUGHT = ChatMessage("assistant", ANSWER.content, reasoning="probe_thought")
CALLED = ChatMessage("assistant", calls=(CALL,))
CALLED_TWICE = ChatMessage("assistant", calls=(CALL, SECOND_CALL))
RESULT = ChatMessage("tool", "probe_result", call_id=CALL.id)
SEEN_RESULT = ChatMessage("tool", IMAGE, call_id=CALL.id, images=(Picture("probe"),))
SECOND_RESULT = ChatMessage("tool", "probe_outcome", call_id=SECOND_CALL.id)


def value_of(call: Call) -> str:
    """The one argument of a probe's call."""
    assert isinstance(call.arguments, dict)
    return str(call.arguments[_KEY])
