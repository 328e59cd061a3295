"""The config's `model` section."""

from typing import Literal, Self

from pydantic import Field, JsonValue, model_validator

from tercet.config.base import Device, Section
from tercet.config.paths import FolderOrHubName, TemplateOrPath


class LoraConfig(Section):
    """Optional: train [an adapter](lora.md) and leave the model frozen. `lora: {}` takes the defaults."""

    rank: int = Field(16, ge=1, le=4096, description="The rank of the LoRA adapter's matrices.")
    alpha: int = Field(32, ge=1, description="LoRA's alpha: the adapter's output is scaled by `alpha / rank`.")
    targets: list[str] = Field(
        default_factory=list,
        description="The layers that get an adapter, such as `q_proj`, `lm_head` or `experts`. Empty: the language "
        "model's linear layers and experts, but not its output layer.",
    )


class ModelConfig(Section):
    """The model to train: any Hugging Face decoder."""

    path: FolderOrHubName = Field(
        description="The model to start from: a name on the Hugging Face Hub, a model's folder, or [an adapter's "
        "folder](lora.md#starting-from-an-adapter).",
    )
    revision: str | None = Field(
        None,
        min_length=1,
        description="The branch, tag or commit of a model on the Hub, for its weights and tokenizer. Unset: `main`.",
    )
    dtype: Literal["auto", "float32", "bfloat16"] = Field(
        "auto",
        description="The precision that the model computes in: `float32`, `bfloat16`, or `auto` for bfloat16 where "
        "the hardware has it. The optimiser's weights are always float32.",
    )
    device: Device = Field(
        "auto",
        description="The device that the model runs on: `cpu`, `cuda`, `cuda:N`, `mps`, or `auto` for the best one "
        "present.",
    )
    trust_remote_code: bool = Field(False, description="Run the Python code that comes with the model.")
    chat_template: TemplateOrPath | None = Field(
        None,
        description="A [chat template](chat.md#another-template) to use in place of the model's: a Jinja file, or its "
        "text. `final/` is saved with it.",
    )
    chat_template_kwargs: dict[str, JsonValue] = Field(
        default_factory=dict,
        description="Keyword arguments for the chat template, such as `{enable_thinking: false}` for Qwen3.",
    )
    processor_kwargs: dict[str, JsonValue] = Field(
        default_factory=dict,
        description="Keyword arguments for the model's [image processor](images.md#the-processor), such as "
        "`{do_image_splitting: false}` for SmolVLM.",
    )
    freeze_vision: bool = Field(
        True,
        description="Leave the vision tower of a model that [sees images](images.md) as it is. False trains it too.",
    )
    quantize: Literal["nf4"] | None = Field(
        None,
        description="`nf4` keeps the frozen model [in four bits](lora.md#qlora), as QLoRA does. It needs `model.lora`.",
    )
    lora: LoraConfig | None = None

    @model_validator(mode="after")
    def _quantized_is_frozen(self) -> Self:
        if self.quantize and not self.lora:
            raise ValueError("quantized weights cannot be trained, so `quantize` needs an adapter; add `lora: {}`")
        return self

    def revision_of(self, source: object) -> str | None:
        """The revision to load a model or a tokenizer at. Only `path` has one: not a teacher, nor a run's folder."""
        return self.revision if str(source) == self.path else None
