"""Faults against real processes. benchmarks/chaos.py does the same at random, many times over."""

import os
import signal
import subprocess
import sys
from collections import Counter

import psutil
import pytest

from support.projects import DIGITS, GATED, TERCET, alive, final_weights, free_address, start_gated, wait_for
from tercet import BufferReader, BufferWriter, Experience
from tercet.errors import EXIT_REPLACED
from tercet.net import streams


def pid_of(project, name):
    return project.services(name)[0]["pid"]


def by_hand(project, service, *overrides):
    """Start one more process for a run that the launcher is running."""
    (redis,), (buffer,) = project.services("redis"), project.services("buffer")
    addresses = ["--redis", f"redis://{redis['address']}", "--buffer", buffer["address"], "--listen", free_address()]
    return project.launch(service, "run/config.resolved.yaml", *addresses, *overrides)


def kill_the_forks_that_wait_for_jobs(project):
    """Open the gate, and let the workers run out of work while the trainer is frozen."""
    os.kill(trainer := pid_of(project, "trainer"), signal.SIGSTOP)
    project.write("gate", "99")
    queues = ("assignments_pending", "assignments_leased")
    wait_for(lambda: not any(map(project.status()["queues"].get, queues)), "the workers to be idle")
    workers = [psutil.Process(worker["pid"]) for worker in project.services("worker")]
    spares = wait_for(lambda: [fork for worker in workers for fork in worker.children()], "a spare fork")
    for spare in spares:
        spare.kill()
    os.kill(trainer, signal.SIGCONT)


def test_each_process_is_killed_in_turn_and_the_weights_are_those_of_an_undisturbed_run(project):
    settings = ("steps=10", "deterministic=true", "checkpoint.every=2", "sync.offset=1")
    project.run(*settings, "run_dir=calm")
    launcher = start_gated(project, 2, *settings)
    for step, name in enumerate(["worker", "redis", "buffer", "explorer", "trainer"], start=2):
        os.kill(pid_of(project, name), signal.SIGKILL)
        project.write("gate", str(step + 1))
        project.wait_for_step(step)
    streams.connect_blocking(f"redis://{project.services('redis')[0]['address']}").flushall()
    kill_the_forks_that_wait_for_jobs(project)
    assert project.finish(launcher).count("has been started again") == 5

    assert final_weights(project.run_dir) == final_weights(project.folder / "calm")
    assert [line["step"] for line in project.metrics()] == list(range(1, 11)) and not project.status()["drops"]


def test_hung_and_crashing_rewards_are_dropped_and_their_neighbours_are_not(project):
    project.write_tasks("train.jsonl", [{"question": word} for word in ("hang", "spin", "crash", "a", "hang", "b")])
    project.write(
        "rewards.py",
        """
        import os, signal, time
        def score(question, completions, **_):
            with open("calls", "a") as calls:
                print(question[0], file=calls)
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            if question[0] == "hang": time.sleep(600)
            if question[0] == "spin": 9 ** 9 ** 9
            if question[0] == "crash": os.abort()
            return [len(text) for text in completions]
        """,
    )
    output = project.run(
        "steps=1", "tasks.per_step=6", "tasks.shuffle=false", "rollout.timeout_s=0.5", "rollout.workers=1"
    )
    assert Counter((project.folder / "calls").read_text().split()) == {"hang": 4, "spin": 2, "crash": 2, "a": 1, "b": 1}
    assert {row["task_id"] for row in project.dump()} == {3, 5}
    assert "Dropped tasks: 1 (crash), 3 (timeout)." in output and "train.jsonl, line 3 was dropped (crash)" in output
    assert "drops        crash 1, timeout 3" in project.tercet("status", "run")


def test_a_crash_loop_ends_the_run_with_the_cause(project):
    project.write("rewards.py", f"import os, sys\nif 'worker' in sys.argv: print('no licence'); os._exit(7)\n{DIGITS}")
    output = project.run(code=2)
    assert "The worker exited with code 7, 5 times in a row." in output and "no licence" in output
    assert "no licence" in project.tercet("status", "run")


@pytest.mark.slow
def test_a_stale_trainer_is_fenced_off_and_its_successor_skips_a_corrupt_checkpoint(project):
    launcher = start_gated(project, 3, "steps=5", "checkpoint.every=1")
    wait_for(lambda: project.status()["checkpoints"] == [2, 1], "the second checkpoint")
    os.kill(stale := pid_of(project, "trainer"), signal.SIGSTOP)
    next(project.run_dir.glob("checkpoints/step-000002*/*.distcp")).write_bytes(b"torn")
    successor = by_hand(project, "trainer")
    project.write("gate", "4")
    project.wait_for_step(3)

    os.kill(stale, signal.SIGCONT)
    wait_for(lambda: not alive(stale), "the stale trainer to exit")
    project.write("gate", "99")
    assert "The trainer has been replaced" in project.finish(launcher)
    successor.kill()
    assert "Resuming from the checkpoint before it" in successor.communicate()[0]
    assert [line["step"] for line in project.metrics()] == [1, 2, 3, 4, 5]
    # A version that came from shared memory has its area's token after the epoch.
    assert {path.suffixes[0] for path in project.run_dir.glob("*s/step-*")} == {".epoch-2"}


def test_a_stale_buffer_on_postgresql_is_fenced_off(project, new_database):
    project.settings = {}
    project.set(run_dir="run", buffer={"url": new_database()})
    stale, old_address = project.start_buffer()
    stale.send_signal(signal.SIGSTOP)
    _, address = project.start_buffer()
    late = subprocess.Popen([sys.executable, "-c", LATE_WRITER, old_address])
    try:
        with BufferWriter(address, "t") as writer:
            writer.write(Experience([1, 2], prompt_length=1))
        stale.send_signal(signal.SIGCONT)
        assert "A newer buffer has taken over" in project.finish(stale, code=EXIT_REPLACED)
    finally:
        late.kill()
        late.wait()
    with BufferReader(address, "t", name="r", batch_size=9) as reader:
        assert [group.experiences[0].tokens[1] for group in reader.read().groups] == [2]
    assert "belongs to another run folder" in project.tercet("buffer", "config.yaml", "run_dir=other", code=2)


LATE_WRITER = "import sys, tercet; tercet.BufferWriter(sys.argv[1], 't').write(tercet.Experience([1, 3], [0, 1]))"


@pytest.mark.slow
def test_async_explorers_join_and_leave_and_staleness_stays_bounded(project, new_database):
    project.set(buffer={"url": new_database()})
    schedule = ("steps=30", "sync.mode=async", "sync.max_staleness=2", "eval.path=test.jsonl", "eval.every=10")
    project.write("rewards.py", GATED)
    project.write("gate", "6")
    launcher = project.start(*schedule)
    project.wait_for_step(3)
    guest, host = by_hand(project, "explorer"), psutil.Process(pid_of(project, "explorer"))
    while "Listening on" not in guest.stdout.readline():
        pass
    project.write("gate", "14")
    project.wait_for_step(8)
    host.suspend()  # from here on, only the guest can sample
    reached = project.status()["step"]
    project.write("gate", "26")
    project.wait_for_step(reached + 4)
    guest.terminate()
    host.resume()
    project.write("gate", "99")
    project.finish(launcher)

    dumped, lines = project.dump(), project.metrics()
    staleness = {row["step"] - 1 - row["version"] for row in dumped}
    assert max(staleness) == 2 and min(staleness) >= 0
    assert len({(row["group"], row["episode"]) for row in dumped}) == len(dumped) == 30 * 2 * 4
    assert [line["eval/version"] for line in lines if "eval/version" in line] == [0, 10, 20, 30]
    assert lines[-1]["rollout/reward"] > lines[1]["rollout/reward"]


@pytest.mark.slow
def test_groups_collected_by_one_run_train_another(project):
    assert "mode=train" in project.run("mode=explore", "steps=3")
    assert not {"final", "versions", "trainer.log"} & {path.name for path in project.run_dir.rglob("*")}
    collected = project.dump()

    project.run_dir = project.folder / "learner"
    project.set(
        run_dir="learner", mode="train", steps=None, rewards=[], tasks={"per_step": 4}, buffer={"source": "run"}
    )
    assert "until the data ends" in project.run()
    assert sorted(row["tokens"] for row in project.dump()) == sorted(row["tokens"] for row in collected)
    assert [(line["step"], line["rollout/groups"]) for line in project.metrics()] == [(1, 4), (2, 2)]
    assert project.metrics()[0]["actor/logprob_gap"] < 1e-4 < project.metrics()[1]["actor/logprob_gap"]
    assert project.status()["checkpoints"] == [2] and final_weights(project.run_dir)


@pytest.mark.slow
def test_a_full_disk_stops_the_run_clearly_and_leaves_it_resumable(project):
    project.write("rewards.py", GATED)
    project.write("gate", "3")
    project.run_dir.mkdir()
    # In a mount namespace of its own, so that the small disk is gone with the script.
    script = f"""
        set -eu
        mount -t tmpfs -o size=16m disk run
        {TERCET} run config.yaml steps=5 checkpoint.every=1 > first.txt 2>&1 &
        until grep -qs '"step": 2' run/metrics.jsonl; do sleep 0.1; done
        cat /dev/zero > run/filler || echo 99 > gate
        wait $! || echo "exit $?" >> first.txt
        rm run/filler
        {TERCET} run config.yaml steps=5 checkpoint.every=1
        {TERCET} dump run > dump.jsonl
    """
    subprocess.run(["unshare", "--map-root-user", "--mount", "sh", "-c", script], cwd=project.folder, check=True)
    first = (project.folder / "first.txt").read_text()
    assert "error: The disk that holds the run folder is full" in first and first.endswith("exit 2\n")
    assert "Traceback" not in first
    assert len((project.folder / "dump.jsonl").read_text().splitlines()) == 5 * 2 * 4
