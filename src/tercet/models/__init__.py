"""Loading a model, LoRA, and the attention that sampling and training share."""

from typing import Any

# Decoders share no base class that types what we call on them.
CausalLM = Any
