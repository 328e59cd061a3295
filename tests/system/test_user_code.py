"""The user's code overlaps, and fails alone. Calls prove that they overlap by waiting for each other."""

from collections import Counter

import pytest

MEETING = """
import os, pathlib, time, uuid

def meet(place, count):
    "Wait until so many calls are here at once."
    folder = pathlib.Path(place)
    folder.mkdir(exist_ok=True)
    (folder / uuid.uuid4().hex).touch()
    while len(os.listdir(folder)) < count:
        time.sleep(0.1)

def note(*words):
    with open("calls", "a") as calls:
        print(*words, file=calls)
"""


@pytest.fixture
def project(project):
    project.write("meeting.py", MEETING)
    project.set(rollout={"samples": 2, "max_new_tokens": 4, "workers": 1, "timeout_s": 60}, steps=1)
    return project


def run_on(project, questions, *overrides):
    project.write_tasks("train.jsonl", [{"question": question} for question in questions])
    return project.run(f"tasks.per_step={len(questions)}", "tasks.shuffle=false", *overrides)


def calls(project):
    return Counter((project.folder / "calls").read_text().splitlines())


def test_plain_rewards_overlap_with_their_signals_loops_and_globals_and_odd_ones_fail_alone(project):
    project.write(
        "rewards.py",
        """
        import asyncio, signal, sqlite3, numpy
        from meeting import meet, note

        DATABASE = sqlite3.connect(":memory:")  # refuses any other thread

        def plain(data_source, solution_str, ground_truth, extra_info=None):
            global mine
            mine = token = object()
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(100)
            meet("rewards", 20)
            signal.alarm(0)
            (one,) = DATABASE.execute("select 1").fetchone()
            return asyncio.run(asyncio.sleep(0, numpy.float32(one if mine is token else -1)))

        def logging(question, completions, log_metric, log_extra, **_):
            log_metric("seen", numpy.int64(2))
            log_extra("array", numpy.eye(2))
            if question[0] == "half": log_metric("\\ud800", 1)
            if question[0] == "raises": raise KeyboardInterrupt
            return (number for number in range(len(completions)))

        async def waiting(question, completions, **_):
            note(question[0])
            if question[0] == "cancelled": raise asyncio.CancelledError
            if question[0] == "exits": await asyncio.gather(leave())
            return [0] * len(completions)

        async def leave():
            raise SystemExit
        """,
    )
    project.set(rewards=["rewards.py:plain", "rewards.py:waiting", "rewards.py:logging"])
    questions = ["cancelled", "exits", "raises", "half", *"abcdef"]
    output = run_on(project, questions)
    rows = project.dump()
    assert [row["reward"] for row in rows if row["task_id"] > 3] == [1, 2] * 6
    assert [row["error"].split()[-1] for row in rows[:6:2]] == [
        "asyncio.exceptions.CancelledError",
        "SystemExit",
        "KeyboardInterrupt",
    ]
    assert rows[-1]["info"] == {"array": [0, 1]} and project.metrics()[0]["rollout/logged/seen"] == 2
    assert calls(project) == Counter([*questions, "half"]) and "Dropped tasks: 1 (workflow_error)." in output


def test_what_a_call_leaves_behind_reaches_no_other_task(project):
    project.write(
        "rewards.py",
        """
        import os, signal, subprocess, sys, time

        def odd(question, completions, **_):
            kind = question[0]
            assert signal.alarm(0) == 0
            if kind == "fork exits":
                assert os.waitstatus_to_exitcode(os.waitpid(os.fork() or sys.exit(3), 0)[1]) == 3
            if kind == "fork raises": os.waitpid(os.fork() or 1 / 0, 0)
            if kind == "a fork returns" and os.fork() == 0: return [-1] * len(completions)
            if kind == "alarm": signal.alarm(100)
            if kind == "no output": sys.stdout = None
            if kind == "interrupts a child":
                with subprocess.Popen(["sleep", "600"]) as child: child.send_signal(signal.SIGINT)
            if kind == "dies": os.kill(os.getpid(), signal.SIGRTMIN + 1)
            return [len(kind)] * len(completions)
        """,
    )
    project.set(rewards=["rewards.py:odd"])
    questions = ["alarm", "a", "fork exits", "fork raises", "a fork returns", "no output", "interrupts a child", "bb"]
    output = run_on(project, [*questions, "dies"])
    assert [row["reward"] for row in project.dump()[::2]] == [len(question) for question in questions]
    assert "Dropped tasks: 1 (crash)." in output and "started again" not in output


def test_plain_environments_overlap_and_one_that_hangs_or_crashes_costs_only_its_task(project):
    project.write(
        "game.py",
        """
        import os, time
        from meeting import meet, note

        class Game:
            def __init__(self, task):
                self.question, self.turns = task.prompt, 0
            def reset(self):
                return "go"
            def step(self, reply):
                self.turns += 1
                note(self.question)
                if self.question == "hang": time.sleep(600)
                if self.question == "crash": os.abort()
                meet(f"turn-{self.turns}", 24)
                return "again", self.turns, self.turns == 2
            def close(self):
                note("closed", self.question)
        """,
    )
    project.set(rewards=[])
    workflow = ("rollout.workflow=environment", "rollout.workflow_args.environment=game.py:Game")
    output = run_on(project, ["hang", "crash", *["fine"] * 12], *workflow, "rollout.timeout_s=8")
    assert "Dropped tasks: 1 (crash), 1 (timeout)." in output and "SIGABRT" in output
    assert {row["reward"] for row in project.dump()} == {3}
    assert (calls(project)["fine"], calls(project)["closed fine"]) == (48, 24)


def test_threads_are_plenty_and_a_slow_task_holds_up_no_later_job(project):
    project.write(
        "flow.py",
        """
        import asyncio, pathlib
        from meeting import meet, note

        async def flow(task, model):
            note(task.id)
            if task.id < 48:
                await asyncio.to_thread(meet, "threads", 48)
            while task.id == 0 and "99" not in pathlib.Path("calls").read_text().split():
                await asyncio.sleep(0.1)
            return await model.sample(task.prompt)
        """,
    )
    assert "Dropped" not in run_on(project, ["q"] * 100, "rollout.workflow=flow.py:flow")
    assert calls(project) == Counter(map(str, range(100)))


def test_code_that_shares_a_global_runs_in_one_process_and_waiting_for_it_is_not_a_tasks_time(project):
    project.write(
        "flow.py",
        """
        import asyncio, time
        from meeting import note

        SEEN = {}

        async def flow(task, model):
            SEEN[task.prompt] = task.id
            return await model.sample(task.prompt)

        def score(data_source, solution_str, ground_truth, extra_info=None):
            return asyncio.run(asyncio.sleep(0.25, len(SEEN) > 0))

        async def later(question, completions, **_):
            note(question[0])
            for _ in range(20):
                await asyncio.sleep(0)
            return [SEEN[question[0]]] * len(completions)
        """,
    )
    project.set(rewards=["flow.py:score", "flow.py:later"])
    output = run_on(project, "abcdefghij", "rollout.workflow=flow.py:flow", "rollout.timeout_s=2")
    assert "one at a time, since two of them share the global `SEEN`" in output
    assert [row["reward"] for row in project.dump()[::2]] == list(range(1, 11))
    assert calls(project) == Counter("abcdefghij")
