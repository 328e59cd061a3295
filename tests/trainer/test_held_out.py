"""The held-out loss, against plain transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from support.learning import batch_of
from support.models import plain_logprobs
from tercet.chat.renderer import Chat
from tercet.errors import TercetError
from tercet_buffer.run.tasksets import TaskSets
from tercet_trainer.follower import Rank
from tercet_trainer.held_out.loss import HeldOutLoss
from tercet_trainer.held_out.rows import tokenize
from tercet_trainer.held_out.saved import measure_saved
from tercet_trainer.leader import Leader

SHORT = [{"question": "hi", "completion": "a"}, {"question": "x" * 600, "completion": "b"}]
LONG = [{"question": f"count to {n}", "completion": "123456789"[:n] * 5} for n in (2, 9)]
PAIRS = [{"question": f"{n} + 1?", "chosen": str(n + 1), "rejected": "no" * n or "?"} for n in range(4)]


def rows_of(config):
    return TaskSets(config).held_out_rows(0)


def sets_of(config):
    return tokenize(config, Chat(config, config.model.path), rows_of(config))


def labelled_loss(model, groups):
    """transformers' own loss, on one padded batch."""
    experiences = [experience for group in groups for experience in group.experiences]
    ids = torch.zeros(len(experiences), max(len(experience.tokens) for experience in experiences), dtype=torch.long)
    labels = torch.full_like(ids, -100)
    for row, experience in enumerate(experiences):
        tokens = torch.tensor(experience.tokens).long()
        ids[row, : len(tokens)] = tokens
        labels[row, : len(tokens)] = tokens.where(torch.tensor(experience.mask) == 1, -100)
    return model(input_ids=ids, labels=labels).loss.item()


def reply_logprob(model, experience):
    return plain_logprobs(model, experience.tokens)[torch.tensor(experience.mask[1:]) == 1].sum()


def after_a_step(config, groups):
    """A leader that has trained on the groups, and the folder of its weights."""
    config.run_dir.mkdir()
    leader = Leader(config, Rank(config))
    leader.train(batch_of(config, groups))
    folder = config.run_dir / "weights"
    folder.mkdir()
    leader.write_weights(folder)
    return leader, folder


@pytest.mark.parametrize("lora", ["", "model.lora={rank: 2}"])
def test_sft_weighs_tokens_within_and_across_sets_and_counts_what_it_drops(project, caplog, lora):
    project.write_tasks("short.jsonl", SHORT)
    project.write_tasks("long.jsonl", [*LONG, {"question": "no reply"}])
    project.set(rewards=[], algorithm="sft", eval={"sets": [{"path": "short.jsonl"}, {"path": "long.jsonl"}]})
    config = project.config(lora, "optimizer.micro_batch_tokens=64")
    short, long = sets = sets_of(config)
    leader, weights = after_a_step(config, long.groups)
    metrics = HeldOutLoss(config, sets).measure(leader.log_likelihoods)

    model = AutoModelForCausalLM.from_pretrained(weights)
    expected = {
        "eval/loss": labelled_loss(model, short.groups + long.groups),
        "eval/short/loss": labelled_loss(model, short.groups),
        "eval/long/loss": labelled_loss(model, long.groups),
        "eval/rows": 3,
        "eval/short/loss_tokens": 2,
        "eval/dropped_rows": 2,
        "eval/short/dropped_rows/prompt_too_long": 1,
        "eval/long/dropped_rows/bad_task": 1,
    }
    for measured in (metrics, measure_saved(config, rows_of(config), weights)):
        assert {key: measured[key] for key in expected} == pytest.approx(expected, abs=1e-4)
    assert measure_saved(config, rows_of(config), None)["eval/long/loss"] > metrics["eval/long/loss"]
    assert "1 of 2 rows (prompt_too_long), such as" in caplog.text and "short.jsonl, line 2" in caplog.text


@pytest.mark.parametrize("lora", ["", "model.lora={rank: 2}"])
def test_dpo_compares_with_the_model_that_the_run_began_with(project, lora):
    project.write_tasks("test.jsonl", PAIRS)
    project.set(rewards=[], algorithm={"name": "dpo", "dpo_beta": 0.3}, eval={"path": "test.jsonl"})
    config = project.config(lora)
    sets = sets_of(config)
    pairs = sets[0].groups
    leader, weights = after_a_step(config, pairs[:1])
    loss = HeldOutLoss(config, sets)
    loss.score_reference(lambda groups: leader.log_likelihoods(groups, of_reference=True))

    model, reference = (AutoModelForCausalLM.from_pretrained(path) for path in (weights, config.model.path))
    gains = [[reply_logprob(model, reply) - reply_logprob(reference, reply) for reply in p.experiences] for p in pairs]
    margins = 0.3 * torch.stack([chosen - rejected for chosen, rejected in gains]).detach()
    expected = {
        "eval/loss": -torch.nn.functional.logsigmoid(margins).mean().item(),
        "eval/margin": margins.mean().item(),
        "eval/accuracy": (margins > 0).float().mean().item(),
    }
    assert margins.abs().min() > 1e-3
    for measured in (loss.measure(leader.log_likelihoods), measure_saved(config, rows_of(config), weights)):
        assert {key: measured[key] for key in expected} == pytest.approx(expected, abs=1e-4)


def test_beside_rewards_only_sets_with_replies_have_a_loss(project, caplog):
    project.write_tasks("gold.jsonl", [{"question": "1 + 1?", "gold": "2"}])
    project.write_tasks("both.jsonl", [{"question": "1 + 1?", "gold": "2", "completion": "It is 2."}])
    project.set(algorithm="sft", eval={"sets": [{"path": "gold.jsonl"}, {"path": "both.jsonl"}], "answer": "gold"})
    config = project.config()
    assert config.has_engines and not any(source.demonstrations for source in config.eval_sources)
    [both] = sets_of(config)
    assert both.source.label == "both" and both.groups[0].experiences[0].mask.sum() == len("It is 2.") + 1
    assert not sets_of(project.config("algorithm=dpo")) and not caplog.text


def test_without_rewards_nothing_is_sampled_and_some_row_must_have_a_reply(project):
    project.set(rewards=[], algorithm="dpo", eval={"path": "test.jsonl"})
    config = project.config()
    assert not config.has_engines and not config.samples_tasks and config.eval_sources[0].demonstrations
    with pytest.raises(TercetError, match=r"(?s)Every held-out row was dropped.*test.jsonl, line 1: .*'chosen'"):
        sets_of(config)
    with pytest.raises(TercetError, match=r"'rewards' is missing. `eval.samples`"):
        project.config("eval.samples=4")
