from types import SimpleNamespace

import pytest
import torch

from support.decoding import decoder_for, run
from support.devices import DEVICE
from support.groups import experience, group_of
from support.learning import advantages_of, backward, batch_of, learner_of, sampled_group, weights
from support.models import FAST, PLAIN, plain_logprobs, tiny_model
from tercet.config.algorithm import AlgorithmConfig
from tercet.models.loading import load_model
from tercet.records.experience import Group
from tercet_buffer.run.plans import hyperparameters
from tercet_explorer.engine.base import Request
from tercet_trainer.algorithms import sampler_gap
from tercet_trainer.learner import Learner
from tercet_trainer.policy import load_base
from tercet_trainer.step import logits
from tercet_trainer.step.optimizer import MasterOptimizer
from tercet_trainer.step.packing import Limit, pack

ROUTERS = ("mlp.gate.weight", "mlp.router.weight")


def mixed_groups(model):
    return [
        sampled_group(model, [1, 0, 0, 0.5], seed=0, temperature=0.6),
        sampled_group(model, [1, 1, 1, 1], seed=1),
        sampled_group(model, [0, None, 1, 1], seed=2, temperature=1.5),
    ]


def backpropagate_by_the_formula(model, groups):
    """One sequence at a time through plain transformers, with nothing shared or skipped."""
    total, count = 0, 0
    for group in groups:
        scored = [member for member in group.experiences if member.reward is not None]
        rewards = torch.tensor([float(member.reward) for member in scored])
        for member, advantage in zip(scored, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
            chosen = plain_logprobs(model, member.tokens, member.temperature)[member.mask[1:] == 1]
            total, count = total - advantage * chosen.sum(), count + len(chosen)
    (total / count).backward()


@pytest.mark.parametrize(
    ("name", "micro_batch_tokens"),
    [*((name, size) for name in FAST for size in (1, 60, 300, 5000)), *((name, 300) for name in PLAIN)],
)
def test_gradients_equal_the_formula_under_every_split(project, name, micro_batch_tokens):
    config, reference = project.config(f"optimizer.micro_batch_tokens={micro_batch_tokens}"), tiny_model(name)
    learner, groups = learner_of(config, name), mixed_groups(reference)
    metrics = backward(learner, batch_of(config, groups))
    backpropagate_by_the_formula(reference, groups)

    assert learner.policy.scorer.fast == (name in FAST)
    assert metrics["actor/logprob_gap"] < 1e-4 and metrics["actor/skipped_groups"] == 1
    for ours, expected in zip(learner.policy.model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.cpu(), expected.grad, atol=2e-5, rtol=1e-3)


def test_logits_are_made_in_chunks_and_only_where_the_loss_applies(project, monkeypatch):
    config, reference, rows = project.config(), tiny_model(), []
    learner, groups = learner_of(config), mixed_groups(reference)[:1]
    monkeypatch.setattr(logits, "chunk_logits", lambda _: 10 * reference.config.vocab_size)
    head = learner.policy.model.get_output_embeddings()
    head.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    backward(learner, batch_of(config, groups))
    backpropagate_by_the_formula(reference, groups)

    assert max(rows) == 10 and sum(rows[:25]) == 1 + 3 + 40 + 200
    torch.testing.assert_close(
        head.weight.grad.cpu(), reference.get_output_embeddings().weight.grad, atol=2e-5, rtol=1e-3
    )


@pytest.mark.parametrize("other_prompt", [[2, 9, 4], [9, 9]])
def test_experiences_with_different_prompts_share_only_what_is_equal(project, other_prompt):
    model, members = tiny_model(), [experience([2, 3, 4], [5, 6]), experience(other_prompt, [7, 8])]
    expected = torch.cat([plain_logprobs(model, member.tokens)[-2:] for member in members])
    (micro,) = pack([members], Limit(99))
    scored = learner_of(project.config()).policy.scorer(micro)
    torch.testing.assert_close(scored.logprobs.cpu(), expected)
    assert micro.keys - micro.size == (1 if other_prompt[0] == 2 else 0)  # the shared tokens


def test_equal_rewards_give_advantages_of_exactly_zero():
    assert advantages_of(group_of([0.1] * 3)) == [0, 0, 0]


def test_an_unscored_sample_is_left_out_not_punished():
    assert advantages_of(group_of([1, None, 1, 1])) == [0, 0, 0]


def test_episodes_count_not_turns():
    turns = [experience([2], [3], reward=1, episode=0, turn=turn) for turn in range(5)]
    result = advantages_of(Group([*turns, experience([2], [3], reward=0, episode=1)]))
    assert result[0] == pytest.approx(-result[1]) == pytest.approx(0.7070, abs=1e-4)


def test_an_older_sampler_is_corrected_by_a_truncated_weight():
    tokens, sampler = SimpleNamespace(old=torch.tensor([0.2, 0.2, 0.9]).log()), torch.tensor([0.2, 0.4, 0.1]).log()
    found, _ = sampler_gap.importance(tokens, sampler, AlgorithmConfig(importance_cap=2))
    assert found.tolist() == pytest.approx([1, 0.5, 2])


def test_a_batch_without_signal_has_no_gradient_and_still_measures_the_gap(project):
    config = project.config()
    learner = learner_of(config)
    metrics = learner.step(batch_of(config, [sampled_group(tiny_model(), [1, 1, 1, 1])]))
    assert (metrics["actor/loss"], metrics["actor/grad_norm"]) == (0, 0) and metrics["actor/logprob_gap"] < 1e-4
    assert torch.equal(weights(learner.policy.model), weights(tiny_model()))  # since this Adam has no momentum yet

    stale = sampled_group(tiny_model(), [1, 1, 1, 1])
    for member in stale.experiences:
        member.logprobs -= 0.5 * member.mask
    assert learner.step(batch_of(config, [stale]))["actor/logprob_gap"] == pytest.approx(0.5, abs=1e-4)


def test_a_batch_without_signal_is_a_step_of_adamw_and_one_with_nothing_scored_is_none(project):
    config = project.config("optimizer={lr: 1.0e-2, weight_decay: 0.5, max_grad_norm: 1.0e+9}")
    learner, expected = learner_of(config), tiny_model()
    matrices = [weight for weight in expected.parameters() if weight.ndim > 1]
    vectors = [weight for weight in expected.parameters() if weight.ndim == 1]
    groups = [{"params": matrices, "weight_decay": 0.5}, {"params": vectors, "weight_decay": 0}]
    adam = torch.optim.AdamW(groups, lr=1e-2, betas=config.optimizer.betas)

    def assert_same_weights():
        torch.testing.assert_close(weights(learner.policy.model), weights(expected), atol=1e-6, rtol=0)

    with_signal = batch_of(config, mixed_groups(tiny_model()))
    for _ in learner.gradients(with_signal, {}):
        for ours, theirs in zip(learner.policy.model.parameters(), expected.parameters(), strict=True):
            theirs.grad = ours.grad.cpu().clone()
        learner.policy.optimizer.step(with_signal.hyperparameters)
    adam.step()
    assert_same_weights()

    adam.zero_grad(set_to_none=False)
    for _ in range(2):  # the second time shows that the batch with nothing scored has not advanced Adam either
        before = weights(expected)
        learner.step(batch_of(config, [sampled_group(tiny_model(), [1, 1, 1, 1])]))
        adam.step()
        assert_same_weights()
        assert (weights(expected) - before).abs().mean() > 1e-3

        learner.step(batch_of(config, [group_of([None, None])]))
        assert_same_weights()


def test_experiences_without_logprobs_or_episodes_count_as_on_policy_and_separate(project):
    config = project.config()
    full, bare = learner_of(config), learner_of(config)
    groups = mixed_groups(tiny_model())
    backward(full, batch_of(config, groups))
    for member in (member for group in groups for member in group.experiences):
        member.logprobs = member.episode = None
    backward(bare, batch_of(config, groups))
    torch.testing.assert_close(
        bare.policy.model.lm_head.weight.grad, full.policy.model.lm_head.weight.grad, atol=2e-5, rtol=1e-3
    )


def test_an_empty_batch_changes_nothing_even_with_momentum(project):
    config = project.config()
    learner = learner_of(config)
    learner.step(batch_of(config, mixed_groups(tiny_model())))
    before = weights(learner.policy.model)
    learner.step(batch_of(config, []))
    learner.step(batch_of(config, [group_of([None, None])]))
    assert torch.equal(weights(learner.policy.model), before) and not torch.equal(before, weights(tiny_model()))


def test_small_steps_move_a_bfloat16_weight(project):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    optimizer, settings = MasterOptimizer(model, torch.bfloat16), hyperparameters(project.config("optimizer.lr=1e-6"))
    for _ in range(100):
        model(torch.ones(1, dtype=torch.bfloat16)).backward()
        optimizer.step(settings)
    assert model.weight.dtype == torch.bfloat16
    assert optimizer.state()["model.weight"].item() == pytest.approx(1 - 1e-4, abs=5e-6)


def test_a_gradient_that_is_not_finite_is_discarded(project):
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer, before = MasterOptimizer(model, torch.float32), weights(model)
    model(torch.tensor([torch.inf])).backward()
    optimizer.step(hyperparameters(project.config()))
    assert torch.equal(weights(model), before) and not model.weight.grad.any()


def test_in_bfloat16_the_published_model_is_the_one_that_the_trainer_scores_with(project):
    config = project.config("model.dtype=bfloat16")
    learner = learner_of(config)
    learner.step(batch_of(config, mixed_groups(tiny_model())))
    learner.policy.saved.write(folder := project.folder / "published")
    published = load_model(config, folder, torch.bfloat16).cpu()
    assert backward(learner, batch_of(config, mixed_groups(published)))["actor/logprob_gap"] < 0.02
    assert torch.equal(weights(published), weights(learner.policy.model))
    assert not torch.equal(weights(published), weights(tiny_model()).bfloat16())


@pytest.mark.parametrize("overrides", [[], ["model.dtype=bfloat16"], ["model.lora={}"], ["algorithm=ppo"]])
def test_an_offloaded_optimiser_is_on_the_host_and_makes_the_same_steps(project, overrides):
    def after_two_steps(offload):
        config = project.config(f"optimizer.offload={offload}", "optimizer.lr=1e-3", *overrides)
        torch.manual_seed(0)
        learner = Learner(config, load_base(config))
        for _ in range(2):
            learner.step(batch_of(config, mixed_groups(tiny_model())))
        return learner.policy

    offloaded, usual = after_two_steps(True), after_two_steps(False)
    state = offloaded.optimizer.state().values()
    assert all(tensor.is_cpu for tensor in state) and offloaded.model.device.type == DEVICE
    computing = {weight.data_ptr() for weight in offloaded.model.parameters()}
    assert computing.isdisjoint(tensor.data_ptr() for tensor in state)
    # A GPU's Adam rounds differently from the host's.
    tolerance = 0 if DEVICE == "cpu" else 1e-4
    assert (weights(offloaded.model) - weights(usual.model)).abs().mean() <= tolerance


def test_the_plain_path_makes_logits_only_where_the_loss_applies(project):
    config, rows = project.config(), []
    learner, groups = learner_of(config, "plain"), mixed_groups(tiny_model("scaled logits"))[:1]
    head = learner.policy.model.get_output_embeddings()
    head.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[1]))
    backward(learner, batch_of(config, groups))
    assert sorted(rows) == [1, 3, 40, 200]


@pytest.mark.parametrize("name", ["experts", "gpt-oss", "hybrid experts"])
def test_the_share_of_routing_decisions_that_differ_from_the_samplers_is_reported(project, name):
    run(decoder_for(name), [request := Request([5, 6, 7], 4, 60, 1.0, 0)], end_tokens=())
    members = [
        experience(request.prompt, reply.tokens, reward=number, routes=reply.routes)
        for number, reply in enumerate(request.replies)
    ]
    config = project.config()
    learner, batch = learner_of(config, name), batch_of(config, [Group(members)])
    assert backward(learner, batch)["actor/routing_mismatch"] == 0
    routers = [weight for path, weight in learner.policy.model.named_parameters() if path.endswith(ROUTERS)]
    routers[-1].data.neg_()  # the last layer now takes the experts that it liked least
    assert backward(learner, batch)["actor/routing_mismatch"] == pytest.approx(1 / len(routers), abs=0.06)
