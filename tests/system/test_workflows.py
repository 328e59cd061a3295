"""Workflows through `tercet run`."""

import json

import pytest

from support.chats import save_scripted

OWN = """
    import asyncio, time, openai, tercet

    async def chatting(task, model):
        async def one(episode):
            first = await episode.chat(task.messages)
            await episode.chat([*task.messages, first, {"role": "user", "content": "more"}], max_tokens=3)
            episode.reward, episode.info["seen"] = len(episode.text), task.answer
        return await model.play(one)

    async def framework(task, model):
        for episode in (episodes := [model.episode() for _ in range(model.samples)]):
            client = openai.OpenAI(base_url=episode.base_url, api_key="none")  # it blocks the event loop
            name = client.models.list().data[0].id
            chunks = client.chat.completions.create(model=name, messages=task.messages, temperature=0, stream=True)
            said = {"role": "assistant", "content": "".join(chunk.choices[0].delta.content or "" for chunk in chunks)}
            messages = [*task.messages, said, {"role": "user", "content": "more"}]
            client.chat.completions.create(model=name, messages=messages)
        return episodes

    async def overflow(task, model):
        await model.episode().chat("a" * 600)

    async def hang(task, model):
        asyncio.ensure_future(model.sample("hi"))
        await asyncio.sleep(0)
        9 ** 9 ** 9

    async def forget(task, model):
        await model.sample("hi")

    async def run(task: tercet.Task, model: tercet.Model, known):
        return await globals()[known[task.id]](task, model)
"""


def with_loss(row):
    return [token for token, loss in zip(row["tokens"], row["mask"], strict=True) if loss]


@pytest.mark.slow
def test_own_workflows_and_agents_on_a_url_are_trained_on_and_their_failures_are_dropped(project):
    project.write("flows.py", OWN)
    known = ["chatting", "framework", "overflow", "hang", "forget"]
    project.write_tasks("train.jsonl", 5)
    project.set(rollout=project.settings["rollout"] | {"workflow": "flows.py:run", "workflow_args": {"known": known}})
    output = project.run(
        "steps=1", "tasks.per_step=5", "tasks.system=be brief", "rollout.timeout_s=5", "rollout.workers=3"
    )
    assert "Dropped tasks: 1 (prompt_too_long), 1 (timeout), 1 (workflow_error)." in output
    assert "it should return a list of episodes" in output

    rows = project.dump()
    assert [(row["task_id"], row["episode"]) for row in rows] == [(task, n) for task in (0, 1) for n in range(4)]
    for row in rows:
        assert (
            row["prompt"].startswith("<s><system>be brief") and "more" in row["completion"] and row["temperature"] == 1
        )
        assert "10" in (mask := "".join(map(str, row["mask"]))) and mask.endswith("1")
    assert all(row["reward"] == row["rewards"]["workflow"] + row["rewards"]["score"] for row in rows[:4])
    assert rows[0]["info"] == {"seen": "1"} and len({json.dumps(row["tokens"]) for row in rows}) == 8
    (line,) = project.metrics()
    assert line["actor/logprob_gap"] < 1e-4 and line["rollout/cached_tokens"] > 2 * line["rollout/prefilled_tokens"] > 0


def test_tools_run_and_their_results_are_seen_but_have_no_loss(project, tmp_path):
    project.write(
        "rewards.py",
        '''
        def add(a: int, b: int) -> dict:
            """Adds two numbers."""
            return {"sum": a + b}

        def score(completions, **_):
            return [sum(message["role"] == "tool" for message in said) for said in completions]
        ''',
    )
    project.write_tasks("train.jsonl", [{"question": [{"role": "user", "content": "hi"}]}])
    workflow = {"workflow": "tools", "workflow_args": {"tools": ["rewards.py:add"], "max_turns": 3}}
    project.set(rollout={"samples": 16, "max_new_tokens": 20} | workflow)
    project.run("steps=1", f"model.path={save_scripted(tmp_path / 'model')}")
    rows = project.dump()
    assert len(rows) == 16 and {row["reward"] for row in rows} == {0, 1, 2} and "Adds two numbers." in rows[0]["prompt"]
    for row in rows:  # each turn is the script's seven tokens, which spell "hello" in two and end with the end token
        assert row["completion"].count('{"sum": 3}') == row["reward"] and len(with_loss(row)) == 7 * (row["reward"] + 1)
    assert project.metrics()[0]["actor/logprob_gap"] < 1e-4


def test_a_gymnasium_environment_gives_the_rewards(project):
    project.write_tasks("train.jsonl", [{"kwargs": {"desc": ["SG"]}}])
    arguments = {"id": "FrozenLake-v1", "actions": list("0123"), "kwargs": {"is_slippery": False}, "max_turns": 4}
    rollout = {
        "workflow": "gymnasium",
        "workflow_args": arguments,
        "samples": 32,
        "max_new_tokens": 20,
    }
    project.set(rewards=[], tasks={"path": "train.jsonl", "template": "go {{ 1 + 1 }}"}, rollout=rollout)
    project.run("steps=1")
    (line,), rows = project.metrics(), project.dump()
    assert not line["rollout/dropped"] and 0 < line["rollout/reward"] < 1
    assert all(row["reward"] == 1 for row in rows if row["info"]["turns"] < 4)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rollout.workflow=tool", "Did you mean 'tools'?"),
        ("rollout.workflow=tools", "required positional argument: 'tools'"),
        ("rollout.workflow=rewards.py:score", "async def"),
    ],
)
def test_a_workflow_that_cannot_work_is_refused_at_once(project, override, message):
    assert message in project.run(override, code=2)
