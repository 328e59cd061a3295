"""A project with a tiny model, made on the spot, for benchmarks of everything but the model."""

import json
import string
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

# The pause makes it likely that a fault finds a worker in the middle of user code.
REWARD = """
import time
def digits(completions, **_):
    time.sleep(0.03)
    return [sum(map(str.isdigit, text)) + len(set(text)) for text in completions]
"""


def write_project(folder: Path) -> None:
    transformers.logging.disable_progress_bar()
    pieces = ["</s>", *string.digits, *string.ascii_lowercase, " "]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    core.decoder = decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(folder / "model")
    torch.manual_seed(0)
    sizes: dict[str, Any] = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    shape = transformers.LlamaConfig(vocab_size=len(pieces), bos_token_id=0, eos_token_id=0, **sizes)
    transformers.LlamaForCausalLM(shape).save_pretrained(folder / "model")

    (folder / "rewards.py").write_text(REWARD)
    (folder / "tasks.jsonl").write_text("".join(json.dumps({"prompt": f"task {n} "}) + "\n" for n in range(50)))
    config = {
        "run_dir": "unused",
        "model": {"path": "model", "device": "cpu", "dtype": "float32"},
        "tasks": {"path": "tasks.jsonl", "per_step": 4},
        "eval": {"path": "tasks.jsonl", "limit": 3, "every": 7},
        "rewards": ["rewards.py:digits"],
        "rollout": {"samples": 4, "max_new_tokens": 10},
        "optimizer": {"lr": 1e-3},
        "checkpoint": {"every": 3, "keep": 2},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
