"""Against the real TRL."""

import asyncio

import pytest

from tercet.rewards.scoring import Sample, Scorer, TrainerState
from tercet.usercode import load_function

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("prompt", ["hello", [{"role": "user", "content": "hello"}]], ids=["text", "messages"])
def test_a_reward_is_called_with_what_grpo_trainer_passes(project, model_folder, prompt):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    project.write("rewards.py", "def score(**kwargs):\n    score.seen = kwargs\n    return [0.0, 1.0]")
    reward, row = load_function(f"{project.folder}/rewards.py:score", "test"), {"prompt": prompt, "level": 3}
    sizes = {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 4, "max_steps": 1}
    settings = GRPOConfig(str(project.run_dir), use_cpu=True, bf16=False, report_to="none", save_strategy="no", **sizes)
    GRPOTrainer(str(model_folder), reward, settings, Dataset.from_list([row])).train()
    theirs = reward.seen

    texts = [each if isinstance(each, str) else each[0]["content"] for each in theirs["completions"]]
    samples = [Sample(text, ids, "length") for text, ids in zip(texts, theirs["completion_ids"], strict=True)]
    asyncio.run(Scorer(project.config()).score(prompt, row, samples, TrainerState()))
    ours = reward.seen

    assert ours is not theirs and ours.keys() == theirs.keys()
    assert all(ours[key] == theirs[key] for key in ours.keys() - {"trainer_state", "log_metric", "log_extra"})
    assert vars(ours["trainer_state"]).keys() <= vars(theirs["trainer_state"]).keys()
