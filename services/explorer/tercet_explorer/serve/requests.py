"""The JSON that agents send. A field that would change the reply is honoured or refused; any other is ignored."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

import grpc
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from tercet.config.base import MAX_TEMPERATURE
from tercet.net.rpc import RefusedError

MAX_CHOICES = 128
MAX_MESSAGES = 10_000
MAX_TOOLS = 1024
MAX_ALTERNATIVES = 20

Kind = TypeVar("Kind", bound=BaseModel)

_UNCONSTRAINED = "Decoding is not constrained, since the trainer has to score what was sampled; ask in the prompt."
_RESHAPED = "It would change the distribution that the trainer has to score."


def parse(kind: type[Kind], body: bytes | str) -> Kind:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        param = ".".join(map(str, problem["loc"]))[:200]
        message = problem["msg"].removeprefix("Value error, ")
        raise RefusedError(
            grpc.StatusCode.INVALID_ARGUMENT, f"{param or 'The body'}: {message}", param or None
        ) from None


class _Json(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts: list[Any] = [part.get("text", part.get("refusal")) if isinstance(part, dict) else part for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("only text parts are supported, not images, audio or files")
    return "".join(texts)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _one_prompt(value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], str | list):
        if len(value) > 1:
            raise ValueError("send one prompt a request, since a completion id stands for one prompt")
        return value[0]
    return value


class CalledFunction(_Json):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(_Json):
    id: str = ""
    function: CalledFunction


class Message(_Json):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_joined)] = ""
    name: str | None = None
    tool_calls: list[ToolCall] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_call_id: str | None = None


class StreamOptions(_Json):
    include_usage: bool = False


class CompletionRequest(_Json):
    """What both routes share. `model` may be anything, so that an agent needs no change but its base URL."""

    # For each field that is not supported: the values that ask for nothing, and why others are refused.
    UNSUPPORTED: ClassVar[dict[str, tuple[tuple[Any, ...], str]]] = {
        "frequency_penalty": ((0,), _RESHAPED),
        "presence_penalty": ((0,), _RESHAPED),
        "repetition_penalty": ((1,), _RESHAPED),
        "min_p": ((0,), _RESHAPED),
        "logit_bias": (({},), _RESHAPED),
        "response_format": (({"type": "text"},), _UNCONSTRAINED),
        "tool_choice": (("auto", "none"), f"Use 'auto' or 'none'. {_UNCONSTRAINED}"),
        "functions": (([],), "Use `tools`."),
        "function_call": (("none", "auto"), "Use `tools`."),
        **dict.fromkeys(
            ("guided_json", "guided_choice", "guided_regex", "guided_grammar", "structured_outputs"),
            ((), _UNCONSTRAINED),
        ),
        "stop_token_ids": (([],), "Use `stop`."),
        "continue_final_message": ((False,), "Send the whole text to /v1/completions."),
        "add_generation_prompt": ((True,), "Send the whole text to /v1/completions."),
        "modalities": ((["text"],), "Replies are text."),
        "chat_template_kwargs": (({},), "Set `model.chat_template_kwargs` in the config."),
        "echo": ((False,), "Replies hold only what was sampled."),
        "suffix": (("",), "Replies continue the prompt."),
        "best_of": ((1,), "Use `n`."),
    }

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=MAX_TEMPERATURE)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=1 << 31)
    seed: int | None = None
    stop: Annotated[list[Annotated[str, Field(max_length=256)]], BeforeValidator(_listed)] = Field([], max_length=16)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: Any) -> Any:
        for name, (harmless, why) in cls.UNSUPPORTED.items() if isinstance(data, dict) else ():
            if data.get(name) not in (None, *harmless):
                raise RefusedError(grpc.StatusCode.INVALID_ARGUMENT, f"This `{name}` is not supported. {why}", name)
        return data

    @property
    def alternatives(self) -> int | None:
        """How many to list with each token; None if log-probabilities were not asked for."""
        raise NotImplementedError


class ChatRequest(CompletionRequest):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: list[dict[str, Any]] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: str = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)

    @model_validator(mode="after")
    def _tools_are_functions(self) -> "ChatRequest":
        # They stay plain dicts, because templates print them with their keys in the order given.
        for tool in self.tools:
            if not (isinstance(function := tool.get("function"), dict) and isinstance(function.get("name"), str)):
                raise ValueError("each of `tools` should be {type: 'function', function: {name, parameters}}")
        return self

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def callable_tools(self) -> list[dict[str, Any]]:
        return self.tools if self.tool_choice == "auto" else []


class TextRequest(CompletionRequest):
    prompt: Annotated[str | list[int], BeforeValidator(_one_prompt)]
    logprobs: int | None = Field(None, ge=0, le=MAX_ALTERNATIVES)

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


class AnyRequest(_Json):
    """Tells the two kinds apart, where no route does."""

    prompt: Any = None
    stream: bool = False


def parse_either(body: str) -> ChatRequest | TextRequest:
    return parse(ChatRequest, body) if parse(AnyRequest, body).prompt is None else parse(TextRequest, body)


class Feedback(_Json):
    model_config = ConfigDict(extra="forbid")  # a mistyped task_id would silently leave episodes ungrouped

    reward: float
    msg_ids: Annotated[list[str], BeforeValidator(_listed)]
    task_id: Annotated[str, BeforeValidator(_as_text)] = ""
    run_id: Annotated[str, BeforeValidator(_as_text)] = ""


class Commit(_Json):
    model_config = ConfigDict(extra="forbid")

    commit_id: Annotated[str, BeforeValidator(_as_text)] = ""
