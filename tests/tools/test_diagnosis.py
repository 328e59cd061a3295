import pytest

from tercet.tools.diagnosis import History, diagnose

HEALTHY = {
    "rollout/no_signal": 0.3,
    "rollout/truncated": 0.1,
    "rollout/staleness": 1,
    "actor/entropy": 0.9,
    "actor/logprob_gap": 0.02,
    "time/step": 10,
    "time/wait": 2,
    "time/rollout": 9,
}


@pytest.mark.parametrize(
    ("change", "kind", "setting"),
    [
        ({"rollout/no_signal": 0.9}, "no_signal", "rollout.samples"),
        ({"rollout/truncated": 0.8}, "truncated", "rollout.max_new_tokens"),
        ({"actor/entropy": 0.05}, "entropy", "optimizer.lr"),
        ({"actor/logprob_gap": 0.1}, "gap", "sync"),
        ({"actor/logprob_gap": 0.1, "rollout/staleness": 0}, "gap", "model.dtype"),
        ({"time/wait": 9}, "trainer_idle", "rollout.workers"),
        ({"time/rollout": 1}, "explorer_idle", "trainer.devices"),
    ],
)
def test_a_lasting_sign_gives_one_warning_with_a_setting_and_a_blip_gives_none(project, change, kind, setting):
    config = project.config("sync.offset=1")
    found = diagnose(config, [{"step": 0}, *[HEALTHY] * 10, *[HEALTHY | change] * 5])
    assert list(found) == [kind] and f"`{setting}" in found[kind]
    assert not diagnose(config, [*[HEALTHY] * 10, HEALTHY | change])
    muted = project.config("sync.offset=1", f"monitor.mute=[{kind}]")
    assert not diagnose(muted, [*[HEALTHY] * 10, *[HEALTHY | change] * 5])


def test_sides_that_take_turns_on_one_device_are_not_idle(project):
    assert not diagnose(project.config(), [HEALTHY | {"time/wait": 9}] * 10)


def test_a_warning_that_has_passed_is_kept_with_its_steps(project):
    history = History(project.config())
    for step in range(1, 31):
        is_cut_short = step in (9, 10, 11, 21, 22, 23)
        entropy = 0.9 if step < 25 else 0.01
        history.add(HEALTHY | {"step": step, "rollout/truncated": float(is_cut_short), "actor/entropy": entropy})
    found = {kind: (trouble.stretches, trouble.holds) for kind, trouble in history.troubles.items()}
    assert found == {"truncated": ([(11, 13), (23, 25)], False), "entropy": ([(29, 30)], True)}


def test_a_young_run_that_is_learning_to_stop_has_time_to_do_so(project):
    def warns(*shares):
        return "truncated" in diagnose(project.config(), [HEALTHY | {"rollout/truncated": share} for share in shares])

    assert warns(0.9, 0.8, 0.9, 0.8, 0.8) and not warns(0.9, 0.8, 0.8, 0.7, 0.6)
    assert warns(0.9, 0.8, 0.8, 0.7, *[0.6] * 6)
