"""A scripted model that thinks in Gemma 4's markers, and whose turns end in a token that is not its eos."""

import json

import httpx2
import openai
import pytest
import transformers

from support.chats import ADD, family_tokenizer, real_template, save_scripted
from support.projects import Project
from support.servers import ask, serve

PIECES = ["\n", "<|channel>", "thought\nNot 5\n", "<channel|>", "6", "</answer>", " or 7", "<turn|>"]
THINKING = "<think>\nNot 5\n</think>"
RECORDING = """
    import json

    def score(completions, **kwargs):
        with open("seen.jsonl", "a") as file:
            file.write(json.dumps(completions) + "\\n")
        return [float(number % 2) for number in range(len(completions))]
"""


@pytest.fixture
def project(tmp_path):
    """The model has no template of its own."""
    tokenizer = family_tokenizer(real_template("gemma4"))
    tokenizer.add_tokens([piece for piece in PIECES if len(piece) > 1 and "|" not in piece])
    tokenizer.chat_template = None
    project = Project(tmp_path, save_scripted(tmp_path / "model", tokenizer, [[piece] for piece in PIECES]))
    project.write("gemma.jinja", real_template("gemma4"))
    project.set(
        model=project.settings["model"] | {"chat_template": "gemma.jinja"},
        rollout={"samples": 2, "max_new_tokens": 40},
        optimizer={"lr": 1e-6},
    )
    yield project
    project.close()


def test_rewards_get_marked_thinking_up_to_the_stop_text_and_the_final_model_stops(project):
    project.write("rewards.py", RECORDING)
    rows = [{"question": "a<turn|>b"}, {"question": [{"role": "user", "content": "q"}], "tools": [ADD]}]
    project.write_tasks("train.jsonl", rows)
    project.run("steps=1", "rollout.stop=</answer>")
    seen = [json.loads(line)[0] for line in (project.folder / "seen.jsonl").read_text().splitlines()]
    text = f"{THINKING}6</answer>"
    assert sorted(seen, key=str) == [text, [{"role": "assistant", "content": text}]]
    dumped = project.dump()
    assert {(row["completion"], row["finish_reason"], sum(row["mask"])) for row in dumped} == {(text, "stop", 5)}
    assert sum("declaration:add" in row["prompt"] for row in dumped) == 2

    final = project.run_dir / "final"
    tokenizer = transformers.AutoTokenizer.from_pretrained(final)
    assert {
        row["tokens"].count(tokenizer.convert_tokens_to_ids("<turn|>")) for row in dumped if not row["task_id"]
    } == {1}
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "q"}], add_generation_prompt=True, return_tensors="pt"
    )
    output = transformers.AutoModelForCausalLM.from_pretrained(final).generate(inputs.input_ids, max_new_tokens=40)
    assert tokenizer.decode(output[0]).endswith("".join(PIECES))


def test_clients_get_reasoning_apart_and_may_send_it_back(project):
    client, answer = serve(project), "6</answer> or 7"
    reply = ask(client)
    message = reply.choices[0].message
    assert (message.content, message.reasoning_content) == (THINKING + answer, "Not 5")
    assert reply.choices[0].finish_reason == "stop"

    deltas = [chunk.choices[0].delta for chunk in ask(client, stream=True, extra_body={"separate_reasoning": True})]
    assert "".join(delta.content or "" for delta in deltas) == answer
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "Not 5"

    question = {"role": "user", "content": "q"}
    prompts = [
        client.chat.completions.create(model="any", messages=[question, said, question]).usage.prompt_tokens
        for said in (message, {"role": "assistant", "content": answer})
    ]
    assert prompts[0] == prompts[1]  # Gemma forgets its thinking at the user's next turn

    for field, value in {"min_tokens": 3, "ignore_eos": True, "bad_words": ["a"], "reasoning_effort": "high"}.items():
        with pytest.raises(openai.BadRequestError, match=field):
            ask(client, extra_body={field: value})
    answered = httpx2.post(f"{client.base_url}feedback", json={"reward": 1, "msg_ids": [reply.id]}).json()
    assert answered["status"] == httpx2.post(f"{client.base_url}commit").json()["status"] == "success"
