"""Checkpoints: what they restore, how they are written beside training, and when they are due."""

import math
import threading

import pytest
import torch

from support.learning import batch_of, leader_of, recorded_checkpoint, sampled_group, weights
from support.models import tiny_model
from tercet.errors import TercetError
from tercet_trainer.state import checkpoints
from tercet_trainer.state.spacing import MAX_REPLAY_S, Spacing


def batch_for(config, number):
    batch = batch_of(config, [sampled_group(tiny_model(), [1, 0, 0, 0.5], seed=number)])
    return type(batch)(number, batch.groups, batch.hyperparameters)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_checkpoint_continues_exactly(project, dtype):
    config = project.config(f"model.dtype={dtype}")
    (first, first_learner), (second, second_learner) = leader_of(config), leader_of(config, seed=1)
    first.train(batch_for(config, 1))
    checkpoint, random_state = recorded_checkpoint(config, first), torch.get_rng_state()
    torch.rand(1)
    second.go_towards(9, [checkpoint], forgotten_batches=0)
    assert second.step == 1 and torch.equal(torch.get_rng_state(), random_state)
    first.train(batch_for(config, 2))
    second.train(batch_for(config, 2))
    assert torch.equal(weights(first_learner.policy.model), weights(second_learner.policy.model))


def test_a_damaged_checkpoint_gives_way_to_the_one_before(project, caplog):
    config, recorded = project.config(), []
    leader, _ = leader_of(config)
    for leader.step in (1, 2):
        recorded.insert(0, recorded_checkpoint(config, leader))
    file = next((config.run_dir / recorded[0].folder).glob("*.distcp"))
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    leader.step = 0
    leader.go_towards(9, recorded, forgotten_batches=0)
    assert leader.step == 1 and "is damaged" in caplog.text
    leader.step = 0
    with pytest.raises(TercetError, match="No earlier checkpoint is kept"):
        leader.go_towards(9, recorded[:1], forgotten_batches=0)


def test_going_back_before_every_checkpoint_starts_over_unless_the_first_batches_are_forgotten(project):
    config = project.config()
    leader, _ = leader_of(config)
    leader.train(batch_for(config, 1))
    first_time = leader.train(batch_for(config, 2))
    checkpoint = recorded_checkpoint(config, leader)
    leader.go_towards(1, [checkpoint], forgotten_batches=0)
    assert leader.step == 0
    leader.train(batch_for(config, 1))
    assert leader.train(batch_for(config, 2)) == first_time
    with pytest.raises(TercetError, match=r"Version 1 is gone.*buffer.retention"):
        leader.go_towards(1, [checkpoint], forgotten_batches=1)


@pytest.mark.parametrize("has_room", [True, False])
def test_steps_beside_a_write_do_not_get_into_the_checkpoint(project, monkeypatch, has_room):
    config, may_write, write = project.config(), threading.Event(), checkpoints._write
    monkeypatch.setattr(checkpoints, "_write", lambda *arguments: may_write.wait(30) and write(*arguments))
    monkeypatch.setattr(checkpoints, "free_bytes", lambda device: 10**12 * has_room)
    (leader, learner), (_, resumed) = leader_of(config), leader_of(config, seed=1)
    for step in (1, 3):  # the second checkpoint reuses the first one's copy
        leader.train(batch_for(config, step))
        expected = {name: tensor.clone() for name, tensor in learner.policy.optimizer.state().items()}
        (folder := config.run_dir / str(step)).mkdir(parents=True)
        if has_room:
            may_write.clear()
        else:
            may_write.set()
        written = leader.start_checkpoint(folder, in_background=True)
        leader.train(batch_for(config, step + 1))
        assert written.done() != has_room
        may_write.set()
        written.result()
        assert checkpoints.load(resumed.policy, folder) == step
        assert all(torch.equal(tensor, expected[name]) for name, tensor in resumed.policy.optimizer.state().items())


def test_a_gradient_is_computed_beside_a_slow_copy_and_its_update_waits_for_it(project, monkeypatch):
    config, may_copy, copied = project.config(), threading.Event(), checkpoints.Writer._copied
    monkeypatch.setattr(checkpoints.Writer, "_copied", lambda *arguments: may_copy.wait(30) and copied(*arguments))
    (leader, learner), (_, resumed) = leader_of(config), leader_of(config, seed=1)
    leader.train(batch_for(config, 1))
    optimizer = learner.policy.optimizer
    expected = {name: tensor.clone() for name, tensor in optimizer.state().items()}
    (folder := config.run_dir / "checkpoint").mkdir(parents=True)

    written = leader.start_checkpoint(folder, in_background=True)
    batch = batch_for(config, 2)
    next(learner.gradients(batch, {}))
    assert optimizer.gradient_norms().sum() > 0 and leader.held_s == 0
    threading.Timer(0.5, may_copy.set).start()
    optimizer.step(batch.hyperparameters)
    assert may_copy.is_set() and leader.held_s > 0

    written.result()
    checkpoints.load(resumed.policy, folder)
    assert all(torch.equal(tensor, expected[name]) for name, tensor in resumed.policy.optimizer.state().items())


def simulate(every, step_s, cost_s, steps):
    """The steps at which checkpoints begin, and the most training that a crash would replay."""
    now, begun, replay_s = 0.0, [], 0.0
    spacing = Spacing(every, size=10**9, clock=lambda: now)
    for step in range(1, steps + 1):
        now += step_s
        spacing.note_step(step, step_s)
        if spacing.seconds_until_due() == 0:
            # The checkpoint before this one counts until this one is written.
            replay_s = max(replay_s, (step - max(begun, default=0)) * step_s + math.floor(cost_s / step_s) * step_s)
            begun.append(step)
            spacing.note_start()
            spacing.note_cost(cost_s)
    return begun, replay_s


def test_a_number_spaces_checkpoints_by_steps():
    assert simulate(3, step_s=1, cost_s=50, steps=10)[0] == [3, 6, 9]


@pytest.mark.parametrize(("step_s", "cost_s"), [(0.1, 0.05), (3, 2), (3, 10), (50, 4), (200, 1)])
def test_auto_costs_under_two_percent_and_replays_at_most_ten_minutes(step_s, cost_s):
    begun, replay_s = simulate("auto", step_s, cost_s, steps=10_000)
    assert len(begun) * cost_s < 0.02 * 10_000 * step_s and replay_s <= MAX_REPLAY_S
    assert (begun[2] - begun[1] - 1) * step_s * 0.01 < cost_s  # and they are not much rarer than they need be


def test_where_checkpoints_are_too_slow_for_both_limits_the_one_on_replay_wins():
    begun, replay_s = simulate("auto", step_s=10, cost_s=100, steps=1000)
    assert begun[2] - begun[1] == 49 and replay_s < 1.2 * MAX_REPLAY_S
