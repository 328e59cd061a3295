"""A sampler that keeps its old weights stops the run."""

import pytest

# Every process starts with this. In the one that explorers come from, it makes copying a version do nothing.
KEEPS_OLD_WEIGHTS = """
import sys
if "explorer" in sys.orig_argv or "multiprocessing.forkserver" in sys.orig_argv[-1]:
    from tercet.weights.names import Receiver
    Receiver.fill = lambda self, saved: None
"""


def run_with_a_stale_sampler(project, *overrides):
    (project.folder / "fault").mkdir()
    project.write("fault/sitecustomize.py", KEEPS_OLD_WEIGHTS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(project.folder / "fault"), prepend=":")
        return project.run(*overrides, code=2)


def test_an_on_policy_run_stops_at_its_first_stale_batch_and_resumes_once_that_is_mended(project):
    output = run_with_a_stale_sampler(project, "steps=4")
    assert "The sampler does not have the trainer's weights. At version 1" in output
    assert [line["step"] for line in project.metrics()] == [1]
    project.run("steps=4")
    assert [line["actor/logprob_gap"] < 1e-3 for line in project.metrics()] == [True, False, True, True]


@pytest.mark.slow
def test_a_run_that_samples_ahead_finds_the_explorer_by_a_probe(project):
    output = run_with_a_stale_sampler(project, "steps=40", "sync.offset=1")
    assert "The explorer at 127.0.0.1" in output and "does not have the trainer's weights" in output
