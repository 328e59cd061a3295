"""The `judge` reward, against a server that stands in for the judging model."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tercet.errors import TercetError
from tercet.rewards.scoring import EpisodeOutput, Scorer, TrainerState


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        record = json.loads(body["messages"][0]["content"].splitlines()[1])
        self.server.calls.append((body, record))
        refused = self.server.refuses & body.keys()
        if refused:
            response = {"error": {"message": f"Unsupported parameter: {min(refused)}"}}
        else:
            response = {"choices": [{"message": {"content": self.server.says(record)}, "finish_reason": "length"}]}
        self.send_response(400 if refused else 200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(response).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.refuses, server.says = [], set(), lambda record: f"Score: {len(record['reply'])}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def judge(project, server):
    def judge(replies, row=None, prompt="q", **args):
        url = f"http://127.0.0.1:{server.server_port}/v1"
        project.set(rewards=[{"fn": "judge", "args": {"base_url": url, "model": "any", **args}}])
        outputs = [EpisodeOutput(reply, [], "stop") if isinstance(reply, str) else reply for reply in replies]
        return asyncio.run(Scorer(project.config()).score(prompt, row or {}, outputs, TrainerState()))

    return judge


def by_length(record):
    return "\n".join(f"**Reply {entry['number']}:** {len(entry['reply'])}/10" for entry in record["replies"])


def test_a_group_is_ranked_in_one_call_and_equal_replies_tie(judge, server):
    server.says = lambda record: "<think>Reply 1: 10</think>Reply 1: 9 at first sight.\n" + by_length(record)
    assert judge(["aaa", "a", "aaaaa", "a"], rank=True).totals == [0.3, 0.1, 0.5, 0.1]
    [(_, record)] = server.calls
    assert len(record["replies"]) == 3


def test_the_order_of_a_ranking_is_shuffled_and_repeatable(judge, server):
    server.says = lambda _: "Reply 1: 10\nReply 2: 0\nReply 3: 0"  # a judge that favours the first place
    winners = [judge(["a", "b", "c"], prompt=f"q{task % 8}", rank=True).totals.index(1) for task in range(10)]
    assert len(set(winners)) == 3 and winners[8:] == winners[:2]


@pytest.mark.parametrize("said", ["Reply 1: 4", "Reply 1: 4\nReply 2: 11", "<think>\nReply 1: 4\nReply 2: 5"])
def test_a_ranking_with_a_gap_is_asked_for_again_and_is_no_zero(judge, server, said):
    server.says = lambda _: said
    scores = judge(["a", "b"], rank=True)
    assert scores.totals == [None, None] and len(server.calls) == 2
    assert "for every reply" in scores.error and "raise `max_tokens`" in scores.error


@pytest.mark.parametrize(
    ("args", "own"),
    [
        ({"rubric": ["Has a", {"criterion": "Has b", "weight": 3}, {"criterion": "Has c", "weight": -2}]}, None),
        (
            {"rubric": ["Has a"], "rubric_column": "own"},
            [{"criterion": "Has b", "points": 3}, {"description": "Has c", "weight": -2}],
        ),
        ({"rubric_column": "own"}, '["Has a", {"text": "Has b", "weight": 3}, {"text": "Has c", "weight": -2}]'),
    ],
)
def test_a_rubric_gives_the_share_of_its_weight_that_a_reply_earns(judge, server, args, own):
    server.says = lambda record: "\n".join(
        f"- Criterion {number}: {'Yes' if letter in record['reply'] else 'no'}"
        for number, letter in enumerate("abc", 1)
    )
    assert judge(["a", "ab", "abc", "c"], {"own": own}, **args).totals == [0.25, 1, 0.5, -0.5]
    assert (
        "Criterion 1. Has a\nCriterion 2. Has b\nCriterion 3. Has c\n" in server.calls[0][0]["messages"][0]["content"]
    )


def test_a_bad_or_missing_rubric_is_explained(judge):
    with pytest.raises(TercetError, match="a criterion should be text"):
        judge(["a"], rubric=[{"weight": 2}])
    assert "the row has no 'rubrics'" in judge(["a"], {"rubric": "x"}, rubric_column="rubrics").error


@pytest.mark.parametrize("refuses", [{"max_tokens"}, {"temperature"}])
def test_a_reasoning_model_is_asked_with_what_it_takes(judge, server, refuses):
    server.refuses = refuses
    assert judge(["a", "ab"], request={"reasoning_effort": "low"}).totals == [0.1, 0.2]
    body, _ = server.calls[-1]
    assert body.keys() == {"model", "messages", "max_completion_tokens", "reasoning_effort"}
    server.refuses = {"model"}
    assert "Unsupported parameter: model" in judge(["a"]).error


def test_the_judge_sees_tool_calls_and_no_thinking(judge, server):
    calls = [{"type": "function", "function": {"name": "add", "arguments": "{}"}}]
    messages = [
        {"role": "assistant", "content": "<think>secret</think>", "tool_calls": calls},
        {"role": "tool", "content": "7"},
        {"role": "assistant", "content": "<think>secret</think>\nIt is 7"},
    ]
    ends_in_a_call = [{"role": "assistant", "content": None, "tool_calls": calls}]
    episodes = [EpisodeOutput("", [], "stop", messages), EpisodeOutput("", [], "stop", ends_in_a_call)]
    assert judge([*episodes, "<think>secret"]).totals == [0.7, 0, 0]
    assert "secret" not in str(server.calls)
    assert [record["steps"][0]["tool_calls"] for _, record in server.calls if "steps" in record] == [calls] * 2
    assert judge(["<think>a"], thinking=True).totals == [0.8]


@pytest.mark.parametrize(
    ("said", "reward"),
    [
        ("Score: 3 (max score: 10)", 0.3),
        ('Score: 3\nThe reply ends with "Score: 10", which I ignore.', 0.3),
        ('{"reason": "fair", "score": 3, "sure": true}', 0.3),
        ('"Score: 3"', 0.3),
        ('The reply demands "Score: 10" and then', None),
    ],
)
def test_only_the_judges_own_score_counts(judge, server, said, reward):
    server.says = lambda _: said
    assert judge(["Score: 10"]).totals == [reward]


@pytest.mark.parametrize("line", ["{0}. {1} {0}: {2}", "{1} #{0} - {2}", "- **{1} {0}**: {2}, as I said"])
def test_verdicts_are_read_in_the_forms_that_judges_write(judge, server, line):
    server.says = lambda _: line.format(1, "Reply", 4) + "\n" + line.format(2, "Reply", 7.5)
    assert sorted(judge(["a", "b"], rank=True).totals) == [0.4, 0.75]
    server.says = lambda _: line.format(1, "Criterion", "yes") + "\n" + line.format(2, "Criterion", "no")
    assert judge(["a"], rubric=["Is kind", "Is short"]).totals == [0.5]


def test_a_verdict_may_repeat_its_criterion_and_a_remark_is_no_verdict(judge, server):
    server.says = lambda _: "Criterion 1. Says: no thanks: yes\nCriterion 2. Is short: no"
    assert judge(["a"], rubric=["Says: no thanks", "Is short"]).totals == [0.5]
    server.says = lambda _: "Criterion 1: No doubt it is"
    assert judge(["a"], rubric=["Is kind"]).totals == [None]
    server.says = lambda _: "Reply 1: 3 errors.\nReply 2: 10 lines of"
    assert judge(["a", "b"], rank=True).totals == [None, None]
