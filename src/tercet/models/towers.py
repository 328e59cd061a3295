"""The parts of a multimodal model that are not its language model: vision and audio towers, and their projectors."""

from torch import nn

from tercet.models import CausalLM


def towers_of(model: CausalLM) -> dict[str, nn.Module]:
    """A model's towers and projectors, by their names in it. Empty for a model that only reads text."""
    language = _language_modules(model)
    towers: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        is_in_tower = name.startswith(tuple(f"{tower}." for tower in towers))
        if not is_in_tower and language.isdisjoint(module.modules()) and list(module.parameters()):
            towers[name] = module
    return towers


def outside_towers(model: CausalLM) -> list[nn.Module]:
    """All of a model's modules but those of its towers, in the model's order."""
    in_towers = {module for tower in towers_of(model).values() for module in tower.modules()}
    return [module for module in model.modules() if module not in in_towers]


def frozen_towers(model: CausalLM, *, freeze_vision: bool) -> dict[str, nn.Module]:
    """The towers that a run leaves as they are. Those for audio are always among them, since no row has any."""
    return {name: tower for name, tower in towers_of(model).items() if freeze_vision or "audio" in name}


def freeze(model: CausalLM, *, freeze_vision: bool) -> None:
    """Keep the frozen towers from the optimiser, whose weight decay would change them even without a gradient."""
    for tower in frozen_towers(model, freeze_vision=freeze_vision).values():
        tower.requires_grad_(False)
    if freeze_vision:
        language = _language_modules(model)
        for module in model.modules():
            if module not in language:  # it may hold a weight itself, as LLaVA does for the end of an image's row
                for weight in module.parameters(recurse=False):
                    weight.requires_grad_(False)


def _language_modules(model: CausalLM) -> set[nn.Module]:
    """The modules that text passes through."""
    config = model.config
    if config.get_text_config() is not config:
        language = set(model.get_decoder().modules())
        for end in (model.get_input_embeddings(), model.get_output_embeddings()):
            language.update(end.modules() if end is not None else ())
        return language
    # A few models, such as Phi-4-multimodal, keep their towers inside the language model.
    tower_configs = [getattr(config, name) for name in ("vision_config", "audio_config") if name in config.sub_configs]
    language = set(model.modules())
    for module in model.modules():
        if any(settings is not None and vars(module).get("config") is settings for settings in tower_configs):
            language.difference_update(module.modules())
    return language
