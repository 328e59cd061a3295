import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tercet.rewards.cpu_limit import holds_within
from tercet.rewards.math import comparing, math_reward

LINES = Path(__file__).with_name("math_answers.txt").read_text().splitlines()[2:]
FORMS = (
    "So we get $\\boxed{%s}$.",
    "%s",
    "We tried 3 cases, and $k = 77$ fails.\nAnswer: %s",
    "<think>It could be \\boxed{77}. <answer>77</answer>? 6 + 7 = 13</think><answer>%s</answer>",
    "With 77 in mind, the final answer is $%s$. I hope it is correct.",
)


def score(gold, reply):
    return math_reward([reply], [gold])[0]


@pytest.mark.parametrize("line", LINES)
def test_an_answer_scores_in_every_form_and_its_neighbours_in_none(line):
    right, *wrong = line.split("  !=  ")
    gold, other = right.split("  ==  ")
    expected = {
        form % answer: 1.0 for form in FORMS for answer in (gold, other) if "$" not in answer.replace("\\$", "")
    }
    expected |= {form % answer: 0.0 for form in FORMS for answer in wrong} | {other: 1.0}
    scores = math_reward(list(expected), [gold] * len(expected))
    assert [reply for reply, score in zip(expected, scores, strict=True) if score != expected[reply]] == []


@pytest.mark.parametrize(
    "gold",
    [
        18, 18.0, "18.00", " 18\n", "$18", "$18$", r"\$18", r"$\$18$", r"\(18\)", "18.", "18 dollars", "€18", "+18",
        "1.8e1", r"\text{18}", r"18\text{ eggs}", "x = 18", "9 * 2 = <<9*2=18>>18 a day\n#### 18", "3 of them\nA: 18",
        r"First $\boxed{9}$ is doubled, so that the result we want is $\boxed{18}.$ That took 2 steps.", r"$\boxed 18$",
        r"\fbox{18}", "The answer is 18.", "<think>9</think>18", ["18"], ["eighteen", 18], "['18']",
        r"['\frac{36}{2}']", {"value": "18"}, 18.000000000000004,
    ],
    ids=repr,
)  # fmt: skip
def test_gold_answers_are_read_as_data_sets_write_them(gold):
    assert math_reward([r"\boxed{18}", r"\boxed{9}", "2"], [gold] * 3) == [1, 0, 0]


@pytest.mark.parametrize("gold", [None, "", " ", [], [None], {}, float("nan"), "see the proof in the text"])
def test_a_gold_answer_that_cannot_be_read_gives_no_score(gold):
    assert score(gold, "18") is None


@pytest.mark.parametrize(
    "reply",
    [
        "She sells 9 eggs for $2 each and makes $18 a day.",
        "It costs $5 and $13, so 5 + 13 = $<<5+13=18>>18 in all.",
        "**Answer:** 18 dollars, over 2 days",
        "### Final Answer\n\n**18**",
        "**Final answer**:\n\\[\n18\n\\]",
        "The answer is 9 eggs * 2 dollars = 18 dollars.",
        "The answer is 18, because 9 is half of it.",
        "The answer is simple. We double 9 to get 18!",
        "The answer is not 9. It is 18.",
        "It takes 1080 minutes, or 18 hours.",
        "After day 2, 18 are left.",
        "He is an 18-year-old.",
        "So he writes a 18-page letter, and pays a $18 fee.",
        "In all $9 + $9 = $ 18",
        "So 36/2 = 2x/2 or 18 = x.",
        "The rope is 18m long.",
        "She earns $18/hour.",
        "The sum is 18 (9 + 9).",
        "The sum is $18$ for all $n$.",
        "9 doubled is 18. I hope this answer is helpful",
        "#### Step 1\nDouble 9.\n#### 2 more checks follow\nSo 9 doubled is\n#### 18",
        "I first got \\boxed{9}, but that misses the second half of the day. So \\boxed{18}.",
        "\\boxed{9} was wrong.\nAnswer: 18",
        "\\boxed{18}. This answer is right in 2 ways.",
        "\\boxed{18}\n\n\\boxed{18}",
        "\\boxed{18 eggs}",
        "9?</think>18",
        "<answer>18",
        "答案是18。",
        "So it is 18, not 9.",
        "The area is 18 cm^2.",
        "It covers 18 units².",
        "It covers $18$ cm$^2$.",
        "It speeds up by 18 m/s^2.",
        "\\boxed{18 \\text{ boys and girls}}",
        "It is 18. It can't be 2.",
        "Twice 9\nA: 18,",
        "Answer: $18/hour",
    ],
)
def test_the_result_is_found_in_prose(reply):
    assert (score(18, reply), score(9, reply), score(2, reply)) == (1, 0, 0)


@pytest.mark.parametrize(
    "reply",
    [
        "17 or 18",
        "17 18",
        "17 or x = 18",
        "The answer is 18. Or maybe 17.",
        "It is 17 or 18.",
        "It is either $17$ or $18$.",
        "There are 17 eggs, or maybe 18 eggs.",
        "The answer is 18 or 17.",
        "Answer: 16, 17, 18",
        "\\boxed{17} \\boxed{18}",
        "\\boxed{17}. Or perhaps \\boxed{18}",
        "\\boxed{17, 18}",
        "\\boxed{18 \\text{ or 17}}",
        "\\boxed{x = 17 \\text{ or } x = 18}",
        "<answer>17 or 18</answer>",
        "<think>\\boxed{18}?</think>It is 4.",
        "<think>It is \\boxed{18}",
        "<think><answer>18</answer></think>",
        "<think>a</think>18<think>or",
        "The answer is not 18.",
        "Answer: not 18",
        "The answer is negative 18.",
        "Answer: minus 18",
        "It is 17, 16 or 18.",
        "Twice 9\nA: 17.999999999999998",
        "She has 9 + 9 = <<9+9",
        "She has 9 + 9 = $",
        [{"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add", "arguments": "18"}}]}],
        [{"role": "assistant", "content": "18?", "tool_calls": [{}]}, {"role": "tool", "content": "18"}],
    ],
    ids=str,
)
def test_hedging_thinking_and_tool_calls_are_no_answer(reply):
    assert (score(17, reply), score(18, reply)) == (0, 0)


def test_a_list_in_prose_keeps_every_item():
    assert math_reward(["They are 2, 4, and 9."] * 2, ["2, 4, 9", "4, 9"]) == [1, 0]


def test_a_small_number_may_be_a_word():
    assert math_reward(["The answer is three.", r"\boxed{\text{Three}}", "four"], [3] * 3) == [1, 1, 0]


def test_waiting_does_not_count_against_the_limit_and_an_alarm_is_left_alone():
    signal.alarm(1000)
    assert holds_within(0.1, lambda: time.sleep(0.3) or sum(range(10**6)) > 0)
    assert signal.alarm(0) > 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_reply_that_cannot_be_worked_out_gets_zero_on_any_thread(monkeypatch):
    monkeypatch.setattr(comparing, "CPU_LIMIT_S", 0.5)
    replies = ["5^{5^{5^{5^5}}}", r"\sqrt{25}", "{" * 900 + "4", "9" * 9000]
    with ThreadPoolExecutor() as pool:
        assert pool.submit(math_reward, replies, [5] * 4).result() == math_reward(replies, [5] * 4) == [0, 1, 0, 0]
