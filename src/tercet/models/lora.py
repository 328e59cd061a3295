"""LoRA, through peft. It is imported on first use, which takes a second or two."""

from pathlib import Path

from tercet.config.schema import LoraConfig
from tercet.errors import TercetError, first_line
from tercet.models.loading import Model


def is_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").is_file()


def add_adapter(model: Model, settings: LoraConfig) -> Model:
    """Changes the model's layers in place, and returns peft's wrapper around it. The adapter is float32."""
    import peft

    targets = settings.targets or "all-linear"
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=settings.rank, lora_alpha=settings.alpha, target_modules=targets)
    try:
        return peft.get_peft_model(model, config).eval()
    except ValueError as error:
        raise TercetError(f"model.lora: {first_line(error)}") from None


def load_adapter(model: Model, folder: Path) -> Model:
    """As `add_adapter`, with a published adapter."""
    import peft

    return peft.PeftModel.from_pretrained(model, folder, torch_device=str(model.device)).eval()


def replace_adapter(wrapper: Model, folder: Path) -> None:
    import peft

    peft.set_peft_model_state_dict(wrapper, peft.load_peft_weights(str(folder), device=str(wrapper.device)))
