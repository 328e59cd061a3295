import asyncio

import pytest

from tercet.errors import TercetError
from tercet.rewards.math import math_reward
from tercet.rewards.scoring import EpisodeOutput, Scorer, TrainerState
from tercet.usercode import load_function

OUTPUTS = [EpisodeOutput("one", [5, 1], "stop"), EpisodeOutput("two", [6, 7], "length")]


def score(project, code, *overrides, prompt="q", row=None):
    project.write("rewards.py", code)
    scorer = Scorer(project.config(*overrides))
    return asyncio.run(scorer.score(prompt, row or {"question": "q", "answer": "1"}, OUTPUTS, TrainerState(3, 10)))


def last_call(project):
    return load_function(f"{project.folder}/rewards.py:score", "test").seen


RECORD = "def score(**kwargs):\n    score.seen = kwargs\n    return [1, 0]"


def test_a_reward_gets_exactly_the_keywords_that_trl_passes(project):
    score(project, RECORD, row={"question": "q", "answer": "1", "prompt": "x", "completion": "y"})
    seen = last_call(project)
    assert callable(seen.pop("log_metric")) and callable(seen.pop("log_extra"))
    assert seen.pop("trainer_state").global_step == 3
    assert seen == {
        "prompts": ["q", "q"],
        "completions": ["one", "two"],
        "completion_ids": [[5, 1], [6, 7]],
        "question": ["q", "q"],
        "answer": ["1", "1"],
    }


def test_a_conversation_gets_its_completions_as_messages(project):
    prompt = [{"role": "user", "content": "q"}]
    score(project, RECORD, prompt=prompt)
    assert last_call(project)["prompts"] == [prompt, prompt]
    assert last_call(project)["completions"][1] == [{"role": "assistant", "content": "two"}]


def test_finish_reasons_are_passed_to_a_function_that_names_them(project):
    code = "async def score(finish_reasons, **_): return [reason == 'stop' for reason in finish_reasons]"
    assert score(project, code).totals == [1.0, 0.0]


def test_none_means_does_not_apply_and_all_none_is_unscored(project):
    code = "def a(**_): return [2, None]\ndef b(**_): return [None, float('nan')]\ndef c(**_): return [1, None]"
    scores = score(project, code, "rewards=['rewards.py:a', 'rewards.py:b', {fn: 'rewards.py:c', weight: -0.5}]")
    assert (scores.totals, scores.error) == ([1.5, None], None)
    assert scores.by_function[0] == {"a": 2, "b": None, "c": 1}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("1 / 0", 'rewards.py", line 2, in bad'),
        ("__import__('sys').exit(3)", "SystemExit: 3"),
        ("[1]", "1 rewards for 2 completions"),
        ("1.0", "should return a list"),
        ("['1', '0']", "in place of a number"),
        ("[float('inf'), 0]", "it returned inf"),
    ],
)
def test_one_failing_function_leaves_the_group_unscored(project, body, message):
    code = f"def good(**_): return [1, 1]\ndef bad(**_): return {body}"
    scores = score(project, code, "rewards=['rewards.py:good', 'rewards.py:bad']")
    assert scores.totals == [None, None]
    assert "The reward 'bad' failed" in scores.error and message in scores.error
    assert "scoring.py" not in scores.error


def test_logged_metrics_and_extras_become_plain_data(project):
    code = """
        import numpy
        def score(log_metric, log_extra, **_):
            log_metric("parsed", 1); log_metric("parsed", numpy.float32(0))
            log_extra("found", [numpy.int64(4), float("nan")])
            return numpy.array([1, 0])
    """
    scores = score(project, code)
    assert (scores.metrics, scores.extras) == ({"parsed": 0.5}, [{"found": 4}, {"found": "NaN"}])


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("maths", "Did you mean 'math'?"),
        ("rewards.py:scor", "has no function 'scor'. Did you mean 'score'?"),
        ("reward.py:score", "does not exist. Did you mean 'rewards.py'?"),
        ("no_such_package.rewards:score", "No module named 'no_such_package'"),
        ("broken.py:score", "SyntaxError"),
    ],
)
def test_a_reward_that_cannot_be_imported_is_explained(project, monkeypatch, reference, message):
    monkeypatch.chdir(project.folder)
    project.write("broken.py", "def score(:")
    with pytest.raises(TercetError) as raised:
        Scorer(project.config(f"rewards.0.fn={reference}"))
    assert message in str(raised.value)


def test_math_reads_the_configured_answer_column(project):
    project.write("rewards.py", "")
    scorer = Scorer(project.config("rewards=[math]"))
    replies = [EpisodeOutput("It is 4.", [], "stop"), EpisodeOutput("It is 9.", [], "stop")]
    row = {"gold": 4, "answer": 9}
    assert asyncio.run(scorer.score("q", row, replies, TrainerState(), answer_column="gold")).totals == [1, 0]


@pytest.mark.parametrize(
    ("gold", "reply", "expected"),
    [
        ("48/2 = <<48/2=24>>24 in May.\n#### 72", "So she sold 72 clips.", 1),
        ("48/2 = <<48/2=24>>24 in May.\n#### 72", "So she sold 24 clips.", 0),
        ("#### 1,234", "It costs $5 and $6.\n#### 1234", 1),
        ("#### -3", "#### -3\nThat took 2 steps.", 1),
        ("#### 10", "#### 1. Add them\nThe answer is 10", 1),
        ("\\frac{1}{2}", "\\boxed{0.5}", 1),
        ("\\frac{1}{2}", "\\frac{1}{2}", 1),
        ("2\\sqrt{2}", "2\\sqrt{2}", 1),
        ("2\\sqrt{2}", "It is 2", 0),
        ("So we get $\\boxed{x+1}$.", "\\boxed{1+x}", 1),
        (12, "12.0", 1),
        ("12", "", 0),
        (None, "12", None),
        ("no number at all", "12", None),
        ("5", "$5^{5^{5^{5^5}}}$", 0),
    ],
)
def test_math(gold, reply, expected):
    assert math_reward(completions=[reply], answer=[gold]) == [expected]
    assert math_reward(completions=[[{"role": "assistant", "content": reply}]], answer=[gold]) == [expected]
