import pytest

from tercet.tools.dashboard.timeline import describe
from tercet_buffer.reports import SamplingSpan


def step(number, end, **seconds):
    return {"step": number, "time/end": end} | {f"time/{name}": value for name, value in seconds.items()}


def test_waits_are_shares_of_the_steps_without_the_last_evaluation_or_a_stop():
    lines = [step(1, 110, wait=6, train=4), step(2, 5010, wait=6, train=4)]
    sampling = [
        SamplingSpan("a", False, 1, 100, 106),
        SamplingSpan("b", False, 1, 101, 105),
        SamplingSpan("a", False, 2, 5000, 5006),
        SamplingSpan("a", True, 2, 5010, 5030),
    ]
    timeline = describe(lines, sampling)
    assert (timeline["trainer_waits"], timeline["explorers_wait"]) == pytest.approx((0.6, 0.4))


def test_the_held_out_loss_has_its_own_bar_and_a_side_that_is_absent_has_no_share():
    timeline = describe([step(1, 10, wait=1, train=4, eval_loss=3, sync=2)], [SamplingSpan("buffer", False, 1, 0, 1)])
    bars = {span["activity"]: (span["start"], span["end"]) for span in timeline["spans"]}
    assert (bars["training"], bars["evaluating"], bars["tokenizing"]) == ((1, 5), (5, 8), (0, 1))
    assert timeline["explorers_wait"] is None
    assert describe([{"step": 0}], [SamplingSpan("a", True, 0, 0, 1)])["trainer_waits"] is None
