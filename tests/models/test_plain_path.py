"""Models whose own code does not do what the plain path expects of it."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Cache

from support.decoding import gaps_to, run, sizes_of
from support.models import VOCABULARY
from tercet.errors import TercetError
from tercet.models.fast_path import use_fast_path
from tercet.models.loading import load_model
from tercet.models.shape import shape_of
from tercet_explorer.engine.base import Request
from tercet_explorer.engine.torch.plain import PlainDecoder

SMALL = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def model_of(kind, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SMALL, initializer_range=0.2, **settings)
    return AutoModelForCausalLM.from_config(config).eval()


def test_an_encoder_is_refused_by_its_config_unless_that_makes_it_a_decoder(project, tmp_path):
    config = project.config(f"model.path={tmp_path / 'bert'}")
    model_of("bert").save_pretrained(tmp_path / "bert")
    with pytest.raises(TercetError, match="it is a bert encoder"):
        shape_of(config, config.model.path)
    with pytest.raises(TercetError, match="it is a bert encoder"):
        load_model(config, config.model.path, torch.float32)
    model_of("bert", is_decoder=True).save_pretrained(tmp_path / "bert")
    assert load_model(config, config.model.path, torch.float32).config.is_decoder


def test_a_model_that_looks_ahead_is_refused_by_a_trial():
    with pytest.raises(TercetError, match="XLNetLMHeadModel is not a causal language model"):
        use_fast_path(model_of("xlnet", d_head=16))


def forgetful(model):
    def drop_the_cache(_, arguments, options):
        return arguments, {name: value for name, value in options.items() if not isinstance(value, Cache)}

    model.register_forward_pre_hook(drop_the_cache, with_kwargs=True)
    return model


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: model_of("openai-gpt"), "it returns no cache"),
        (lambda: forgetful(model_of("llama")), "its cache changes its logits"),
    ],
)
def test_a_model_without_a_working_cache_is_decoded_without_one(caplog, make, cause):
    model = make().requires_grad_(False)
    work = [Request([2, 3, 4, 5], 3, 12, 1.0, 0), Request([6, 7], 2, 5, 1.0, 1)]
    run(PlainDecoder(model, sizes_of()), work)
    assert gaps_to(model, work).max() < 2e-4 and cause in caplog.text
