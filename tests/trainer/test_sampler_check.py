"""Which batches the trainer judges its sampler by, and at what gap it stops."""

import pytest

from support.groups import experience
from tercet.errors import TercetError
from tercet.records.experience import Batch, Group
from tercet.v1.buffer_pb2 import AttachTrainerResponse
from tercet_trainer.sampler_check import SamplerCheck


def stops(project, gap, *overrides, version=4, tokens=64, temperature=1.0, **run):
    """Whether step 5 ends the run, given its gap."""
    check = SamplerCheck(project.config(*overrides), AttachTrainerResponse(steps=9, **run), None, None)
    sampled = experience([2, 3], [4] * tokens, version=version, temperature=temperature)
    try:
        check.after_training(Batch(5, [Group([sampled])]), {"actor/logprob_gap": gap}, training_s=1)
    except TercetError:
        return True
    return False


@pytest.mark.parametrize(
    ("overrides", "batch", "allowed", "refused"),
    [
        ([], {}, 0.009, 0.011),
        (["model.dtype=bfloat16"], {}, 0.19, 0.21),
        ([], {"temperature": 0.1}, 0.09, 0.11),
        ([], {"tokens": 2}, 0.039, 0.041),
        (["sync.max_logprob_gap=3"], {}, 2.9, 3.1),
    ],
)
def test_the_limit_follows_what_rounding_can_do(project, overrides, batch, allowed, refused):
    assert not stops(project, allowed, *overrides, **batch)
    assert stops(project, refused, *overrides, **batch)


def test_a_batch_from_older_weights_or_from_before_the_restart_is_not_judged(project):
    assert not stops(project, 5.0, version=3)
    assert not stops(project, 5.0, recorded_batches=5)
    assert stops(project, 5.0, recorded_batches=4)
