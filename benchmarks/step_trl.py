"""TRL's side of the step benchmark: step_trl.py PROJECT OUT [KEY=JSON ...]"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, Image
from transformers import AutoConfig, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from step_reward import spread
from tercet.config import load_config
from tercet.models import towers
from tercet.models.loading import choose_device, choose_dtype

GPU_PASSES = 8  # with fewer, its logits do not fit in 80 GB


class WriteMetrics(TrainerCallback):
    def __init__(self, path: Path) -> None:
        self._path = path

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if "reward" in logs:
            line = {
                "rollout/length": logs["completions/mean_length"],
                "rollout/no_signal": logs["frac_reward_zero_std"],
            }
            with self._path.open("a") as file:
                file.write(json.dumps(line) + "\n")


def main(project: Path, out: Path, changes: list[str]) -> None:
    config = load_config(project / "config.yaml")
    on_cpu, dtype = choose_device(config).type == "cpu", choose_dtype(config)
    # On a CPU, a group at a time is as fast as the whole batch at once, in half the memory.
    passes = config.tasks.per_step if on_cpu else GPU_PASSES
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length, which costs minutes
    settings = {
        "output_dir": str(out),
        "max_steps": config.steps,
        "learning_rate": config.optimizer.lr,
        "num_generations": config.rollout.samples,
        "max_completion_length": config.rollout.max_new_tokens,
        "per_device_train_batch_size": config.tasks.per_step * config.rollout.samples // passes,
        "gradient_accumulation_steps": passes,
        "beta": 0.0,
        "shuffle_dataset": False,
        "model_init_kwargs": {"dtype": dtype},  # bfloat16 weights with no float32 copy, where the hardware has it
        "bf16": dtype == torch.bfloat16,
        "use_cpu": on_cpu,
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    } | {key: json.loads(value) for key, _, value in (change.partition("=") for change in changes)}
    assert config.tasks.path
    tasks = Dataset.from_list([json.loads(line) for line in config.tasks.path.read_text().splitlines()])
    if "image" in tasks.column_names:
        tasks = tasks.cast_column("image", Image())
        # Random weights now and then draw the image's placeholder, for which the model would find no picture.
        placeholder = AutoConfig.from_pretrained(config.model.path).image_token_id
        settings["generation_kwargs"] = {"suppress_tokens": [placeholder]}
    callbacks = [WriteMetrics(out / "metrics.jsonl")]
    trainer = GRPOTrainer(config.model.path, spread, GRPOConfig(**settings), tasks, callbacks=callbacks)
    towers.freeze(trainer.model, freeze_vision=config.model.freeze_vision)  # as on our side
    trainer.train()


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
