import json
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import loading
from support.adapters import save_adapter
from support.groups import experience
from support.learning import write_checkpoint
from support.models import save_tiny
from support.on_ranks import CASES, MODELS, batch_for, learner_for
from support.projects import ROOT, Project
from support.vision import save_seeing
from tercet.config import load_config
from tercet.models.shape import shape_of
from tercet_trainer.state import checkpoints
from tercet_trainer.step.packing import Limit, pack_evenly


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.lists(st.integers(1, 300), min_size=1, max_size=6), min_size=1, max_size=9), st.integers(2, 5))
def test_ranks_get_equally_many_micro_batches_and_each_experience_once(lengths, ranks):
    groups = [[experience([2] * 9, [3] * length) for length in group] for group in lengths]
    shares = pack_evenly(groups, Limit(256), ranks)
    assert len(shares) == ranks and len({len(share) for share in shares}) == 1
    packed = [member for share in shares for batch in share for member in batch.experiences if member.tokens[0]]
    assert sorted(map(id, packed)) == sorted(id(member) for group in groups for member in group)
    assert all(0 < batch.size <= 256 or len(batch.experiences) == 1 for share in shares for batch in share)


def test_ranks_get_about_equally_many_tokens():
    groups = [[experience([2 + n] * 50, [3 + k] * (7 * n * k % 400 + 1)) for k in range(8)] for n in range(32)]
    loads = [sum(batch.size for batch in share) for share in pack_evenly(groups, Limit(4096), 4)]
    assert max(loads) < 1.1 * min(loads)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, model_folder):
    """One rank makes step 1. Step 2 is then made from its checkpoint twice: by itself, and by two ranks."""
    folder, alone = Project(tmp_path_factory.mktemp("ranks"), model_folder).folder, {}
    for name, model in MODELS.items():
        save_tiny(folder / name, model)
    save_seeing(folder / "seeing")
    save_adapter(folder / "adapter", model_folder, targets=["q_proj", "lm_head"])
    for case in CASES:
        config, learner = learner_for(case, folder)
        learner.step(batch := batch_for(case, config))
        for name in ("start", "one", "two"):
            (folder / case / name).mkdir(parents=True)
        write_checkpoint(learner.policy, 1, folder / case / "one")
        before = {name: tensor.clone() for name, tensor in learner.policy.optimizer.state().items()}
        alone[case] = learner, before, learner.step(batch)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    # The ranks must import the same Tercet as this process.
    search_path = os.pathsep.join([str(ROOT / "tests"), *sys.path])
    environment = os.environ | {"PYTHONPATH": search_path, "GLOO_SOCKET_IFNAME": "lo"}
    command = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *torchrun]  # it listens everywhere
    done = subprocess.run(
        [*command, "--nproc-per-node=2", "-m", "support.on_ranks", folder],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return folder, alone


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_two_ranks_load_the_weights_and_make_the_adapter_that_one_does(trained, case):
    policy = learner_for(case, trained[0])[1].policy
    alone = {name: tensor.clone() for name, tensor in policy.optimizer.state().items()}
    checkpoints.load(policy, trained[0] / case / "start")
    torch.testing.assert_close(policy.optimizer.state(), alone, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_two_ranks_make_the_update_that_one_does_and_checkpoints_cross_over(trained, case):
    folder, (learner, before, metrics) = trained[0], trained[1][case]
    tolerance = 0.05 if "bfloat16" in case else 1e-3
    assert json.loads((folder / case / "metrics.json").read_text()) == pytest.approx(
        metrics, rel=tolerance, abs=tolerance / 10
    )
    assert len(list((folder / case / "two").glob("*.distcp"))) == 2

    loaded = learner_for(case, folder)[1].policy
    assert checkpoints.load(loaded, folder / case / "two") == 2
    for suffix in (".weight", ".exp_avg", ".exp_avg_sq"):
        alone, together = (
            torch.cat([(tensor - before[name]).flatten() for name, tensor in state.items() if name.endswith(suffix)])
            for state in (learner.policy.optimizer.state(), loaded.optimizer.state())
        )
        assert alone.norm() > 0 and (together - alone).norm() < tolerance * alone.norm()

    loaded.saved.write(folder / case / "again")
    published, again = (
        load_file(next((folder / case / name).glob("*.safetensors"))) for name in ("published", "again")
    )
    assert published.keys() == again.keys() and all(torch.equal(published[name], again[name]) for name in again)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only there can a process reset its own peak")
def test_no_rank_holds_the_whole_model_while_it_loads_or_publishes(tmp_path):
    sizes = loading.SHAPE | {"vocab_size": 2000, "hidden_size": 512, "intermediate_size": 1408}
    loading.write_project(tmp_path, None, sizes)
    config = load_config(tmp_path / "config.yaml")
    whole_bytes = 4 * shape_of(config, config.model.path).parameters
    for phases in loading.run_ranks(tmp_path, "all weights, with a critic", 2):
        assert 0.45 * whole_bytes < phases["the model"]["peak"] < 0.7 * whole_bytes
        assert phases["the reference"]["peak"] < 0.8 * whole_bytes
        assert phases["publishing a version"]["peak"] < 0.2 * whole_bytes
