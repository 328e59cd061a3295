"""Saved tensors get into a model's own, whatever transformers renames, fuses or permutes in between."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from support.learning import weights
from support.models import FAST, PLAIN, tiny_model
from tercet.weights import names
from tercet.weights.names import Receiver
from tercet_trainer.saved_weights import SavedWeights


@pytest.mark.parametrize("name", FAST | PLAIN)
def test_we_save_what_transformers_does_and_copy_it_back_in_place(tmp_path, name):
    trained = tiny_model(name, seed=1)
    trained.save_pretrained(tmp_path / "theirs")
    SavedWeights(trained, torch.float32).write(tmp_path / "ours")
    ours, theirs = (load_file(tmp_path / side / "model.safetensors") for side in ("ours", "theirs"))
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)

    tiny_model(name, seed=0).save_pretrained(tmp_path / "old")
    sampler = AutoModelForCausalLM.from_pretrained(tmp_path / "old").requires_grad_(False)
    addresses, receiver = [weight.data_ptr() for weight in sampler.parameters()], Receiver(sampler)
    assert receiver.fits(ours)
    receiver.fill(ours)
    assert torch.equal(weights(sampler), weights(trained))
    assert [weight.data_ptr() for weight in sampler.parameters()] == addresses


def test_a_saved_tensor_that_is_no_view_of_the_models_is_unscrambled(monkeypatch):
    def shuffled(model, tensors):
        return {f"saved.{key}": torch.cat(tensor.chunk(2)[::-1]).t().clone() for key, tensor in tensors.items()}

    monkeypatch.setattr(names, "as_saved", shuffled)
    trained, sampler = tiny_model(seed=1), tiny_model(seed=0).requires_grad_(False)
    saved = {key: tensor for layer in names.tensors_by_layer(trained) for key, tensor in shuffled(None, layer).items()}
    Receiver(sampler).fill(saved)
    assert torch.equal(weights(sampler), weights(trained))


def test_tensors_that_are_missing_extra_or_of_another_shape_do_not_fit():
    model = tiny_model()
    receiver = Receiver(model)
    saved = {key: tensor for layer in names.tensors_by_layer(model) for key, tensor in layer.items()}
    assert receiver.fits(saved)
    assert not receiver.fits(dict(list(saved.items())[1:]))
    assert not receiver.fits(saved | {"extra": torch.ones(1)})
    assert not receiver.fits(saved | {"model.norm.weight": torch.ones(1)})
