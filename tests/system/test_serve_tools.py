"""A scripted model that calls tools, served behind a token and TLS."""

import json
import ssl
from contextlib import closing

import httpx2
import openai
import pytest
import redis

import tercet
from support.chats import ADD, BAD, save_scripted
from support.projects import Project
from support.servers import ask, make_certificate, serve
from tercet.net import rpc

TOKEN = 'a"long\\token'


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    certificate, key = make_certificate(folder)
    with closing(Project(folder, save_scripted(folder / "model"))) as project, pytest.MonkeyPatch.context() as patch:
        for name, value in {"TOKEN": TOKEN, "TLS_CERT": certificate, "TLS_KEY": key}.items():
            patch.setenv(f"TERCET_{name}", str(value))
        project.set(serve={"tls_cert": "cert.pem", "tls_key": "key.pem", "sampling": {"temperature": 1, "top_p": 1}})
        project.http = httpx2.Client(verify=ssl.create_default_context(cafile=certificate))
        project.client = serve(project, "rollout.max_new_tokens=20", "optimizer.lr=1e-6", http_client=project.http)
        yield project


def test_calls_come_whole_or_as_deltas_and_a_malformed_one_as_text(served):
    options = {"model": "any", "messages": [{"role": "user", "content": "hi"}], "tools": [ADD], "n": 8, "seed": 0}
    whole = served.client.chat.completions.create(**options)
    with served.client.chat.completions.stream(**options) as stream:
        streamed = stream.get_final_completion()
    for reply in (whole, streamed):
        outcomes = [
            (
                choice.finish_reason,
                choice.message.content,
                [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()],
            )
            for choice in reply.choices
        ]
        assert {json.dumps(outcome) for outcome in outcomes} == {
            json.dumps(("tool_calls", "hello", [("add", '{"b": 2, "a": 1.0}')])),
            json.dumps(("stop", f'hello<tool_call>{{"name":"add",{BAD}</tool_call>', [])),
        }
    assert not any(
        choice.message.tool_calls for choice in ask(served.client, tools=[ADD], tool_choice="none", n=8).choices
    )
    single = ask(served.client, tools=[ADD], parallel_tool_calls=False, n=8, seed=0)
    assert {len(choice.token_ids) for choice in single.choices if choice.message.tool_calls} == {6}


def test_a_tool_episode_is_one_experience_of_the_sampled_ids_whatever_sampling_was_asked_for(served):
    client, messages = served.client, [{"role": "user", "content": "hi"}]
    first = ask(client, messages=messages, tools=[ADD], n=8, seed=0, temperature=0, top_p=0.1)
    good = next(choice for choice in first.choices if choice.message.tool_calls)
    bad = next(choice for choice in first.choices if not choice.message.tool_calls)
    said = good.message.model_dump()
    said["tool_calls"][0]["function"]["arguments"] = '{"a":1,"b":2}'
    result = {"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": "3"}
    second = ask(client, messages=[*messages, said, result], tools=[ADD])
    assert client.feedback(1, [f"{first.id}:{good.index}", second.id], task_id="a")["trainable"]
    assert client.feedback(0, f"{first.id}:{bad.index}", task_id="a")["trainable"]
    client.wait_for_version(client.commit()["explore_step_num"], timeout_s=60)

    rows = served.dump()
    with_loss = [[token for token, loss in zip(row["tokens"], row["mask"], strict=True) if loss] for row in rows]
    assert with_loss == [good.token_ids + second.choices[0].token_ids, bad.token_ids]
    assert rows[0]["tokens"] == second.prompt_token_ids + second.choices[0].token_ids
    assert served.metrics()[0]["actor/logprob_gap"] < 1e-4


def test_http_grpc_and_redis_all_need_the_token(served, monkeypatch):
    url, (buffer,), (server,) = (
        served.services("http")[0]["address"],
        served.services("buffer"),
        served.services("redis"),
    )
    assert url.startswith("https://") and served.http.get(f"{url}/health").status_code == 200
    assert served.http.get(f"{url}/metrics").status_code == 401
    with pytest.raises(openai.AuthenticationError):
        tercet.Client(url, token="wrong", http_client=served.http).commit()
    with pytest.raises(redis.AuthenticationError):
        redis.from_url(f"redis://{server['address']}").ping()
    assert all(service["health"] == "up" for service in served.status()["services"])
    assert json.loads(served.tercet("query", "run", "complete", '{"prompt": "a", "stream": true}').splitlines()[0])
    assert TOKEN not in (served.run_dir / "config.resolved.yaml").read_text() + served.logs()

    monkeypatch.setenv("TERCET_TOKEN", "wrong")
    assert "UNAUTHENTICATED" in served.tercet("query", "run", "metrics", code=2)
    with (
        pytest.raises(PermissionError, match="TERCET_TOKEN"),
        tercet.BufferReader(buffer["address"], "a", name="a") as reader,
    ):
        reader.read()
    assert "The buffer refused" in served.tercet(
        "trainer", "run/config.resolved.yaml", "--buffer", buffer["address"], code=2
    )
    assert rpc.is_serving(buffer["address"], 5)
    monkeypatch.delenv("TERCET_TLS_CERT")
    assert not rpc.is_serving(buffer["address"], 5)
