"""Adapters that have learned something, and the models that users get from them."""

from contextlib import contextmanager

import peft
import torch
from transformers import AutoModelForCausalLM

from support.models import plain_logprobs, tiny_tokenizer
from tercet.config.model import LoraConfig
from tercet.models import lora

TOKENS = list(range(2, 30))


def save_adapter(folder, base, **settings):
    """Write what a LoRA run on the model in the folder `base` leaves as `final/`."""
    wrapper = lora.add_adapter(AutoModelForCausalLM.from_pretrained(base), LoraConfig(**{"rank": 4} | settings))
    torch.manual_seed(1)
    for weight in wrapper.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.05)
    lora.save(wrapper, folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def as_users_load(folder):
    return peft.AutoPeftModelForCausalLM.from_pretrained(folder)


def assert_same_policy(found, expected):
    assert distance(found, expected) < 2e-4


def distance(first, second):
    with own_attention(first), own_attention(second):
        return (plain_logprobs(first, TOKENS) - plain_logprobs(second, TOKENS)).abs().max()


@contextmanager
def own_attention(model):
    """A learner's model takes the fast path, and cannot be called as transformers' own."""
    implementation = model.config._attn_implementation
    model.set_attn_implementation("eager")
    with torch.no_grad():
        yield model
    model.set_attn_implementation(implementation)
