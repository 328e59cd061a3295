"""Record what the importable Tercet stores and offers, for tests/released to hold later versions to.

    python scripts/record_release.py tests/released/COMMIT

For each of four projects it writes NAME.tar.xz, the project as a kill left it, and NAME.json, what this release
itself reads from that archive. surface.yaml has the config keys, the commands and the Python names.
"""

import argparse
import json
import os
import socket
import string
import subprocess
import sys
import tarfile
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
import yaml
from record_surface import describe_surface
from tokenizers import Tokenizer, decoders, models

import tercet
from tercet import BufferReader, BufferWriter, Experience, Group

Json = dict[str, Any]

TERCET = [sys.executable, "-P", "-m", "tercet"]
# They name the processes and files of the machine that ran them, and nothing needs them to resume.
LEFT_OUT = ("logs", "services.json", "__pycache__", ".tercet-scratch-*", ".redis.conf")
# Weights are compared by the log-probabilities that they give these tokens.
PROBE_TOKENS = list(range(2, 34))
CENTURY_S = 100 * 365 * 86400

# A run is killed in step 6 of 8, two steps after its checkpoint. Of that step's tasks, 10 is stored and 11 is not.
STEPS, TASKS_PER_STEP, CHECKPOINT_STEP, LAST_TRAINED_STEP, HELD_TASK = 8, 2, 3, 5, 11
REWARDS = f'''\
import time
from pathlib import Path

FOLDER = Path(__file__).parent


def score(completions, number, **kwargs):
    """Reward digits, and note the task in scored.txt. The bonus by position gives every group a signal."""
    while number[0] == {HELD_TASK} and (FOLDER / "hold").exists():
        time.sleep(0.1)
    with (FOLDER / "scored.txt").open("a") as file:
        print(number[0], file=file)
    return [sum(map(str.isdigit, text)) / 6 + position / 100 for position, text in enumerate(completions)]
'''

PROMPT = [{"role": "user", "content": "what is 1 + 1?"}]


def record_grpo(project: Path, archive: Path) -> Json:
    """All weights, in bfloat16, with versions that are stored as deltas."""
    settings = {"model": {"dtype": "bfloat16"}, "optimizer": {"lr": 0.01}, "sync": {"delta": True}}
    recorded = _record_half_a_run(project, archive, settings)
    if not list(project.glob(f"run/versions/step-{LAST_TRAINED_STEP:06d}.*.delta")):
        raise SystemExit("The newest version is not a delta. Lower the learning rate.")
    return recorded


def record_lora(project: Path, archive: Path) -> Json:
    """An adapter, in float32."""
    settings = {"model": {"dtype": "float32", "lora": {"rank": 2, "alpha": 4}}, "optimizer": {"lr": 0.01}}
    return _record_half_a_run(project, archive, settings)


def _record_half_a_run(project: Path, archive: Path, settings: Json) -> Json:
    _save_tiny_model(project / "model")
    tasks = [{"prompt": f"what is {number} + 1?", "number": number} for number in range(STEPS * TASKS_PER_STEP)]
    (project / "train.jsonl").write_text("".join(json.dumps(task) + "\n" for task in tasks))
    (project / "rewards.py").write_text(REWARDS)
    config = settings | {
        "run_dir": "run",
        "steps": STEPS,
        "model": {"path": "./model", "device": "cpu"} | settings["model"],
        "tasks": {"path": "train.jsonl", "per_step": TASKS_PER_STEP, "shuffle": False},
        "rewards": [{"fn": "rewards.py:score"}],
        "rollout": {"samples": 4, "max_new_tokens": 6},
        "checkpoint": {"every": CHECKPOINT_STEP},
    }
    (project / "config.yaml").write_text(yaml.safe_dump(config))

    (project / "hold").touch()
    with _until_killed(project, "run", "config.yaml"):
        _wait_for(lambda: len(_metrics(project)) == LAST_TRAINED_STEP, f"step {LAST_TRAINED_STEP}")
        _wait_for(lambda: _status(project)["tables"]["train"]["groups"] == HELD_TASK, "the next step's first group")
    (project / "hold").unlink()
    (project / "scored.txt").unlink()
    _pack(project, archive)
    return _read_run(project, export_steps=[CHECKPOINT_STEP, LAST_TRAINED_STEP]) | {
        "tasks_left": list(range(HELD_TASK, len(tasks)))
    }


def record_served(project: Path, archive: Path) -> Json:
    """One trained commit, then feedback that is not committed and a completion that has no feedback yet."""
    _save_tiny_model(project / "model")
    config = {
        "run_dir": "run",
        "model": {"path": "./model", "device": "cpu", "dtype": "float32"},
        "rollout": {"max_new_tokens": 6},
        "optimizer": {"lr": 0.01},
        "checkpoint": {"every": 1},
        "serve": {"expire_s": CENTURY_S},  # the ledger holds deadlines, which must not pass before the tests run
    }
    (project / "config.yaml").write_text(yaml.safe_dump(config))

    with _until_killed(project, "serve", "config.yaml"):
        url = _wait_for(lambda: _base_url(project), "the server")
        client = tercet.Client(url)
        client.wait_for_version(0)
        committed = [_play_episode(client, reward, task_id="first") for reward in (0.0, 0.5, 1.0)]
        client.wait_for_version(client.commit()["explore_step_num"])
        _wait_for(lambda: _status(project)["checkpoints"], "the checkpoint")
        routes = _call_routes(url, {key: committed[0][key] for key in ("reward", "task_id")}, committed[0]["id"])
        uncommitted = [_play_episode(client, reward, task_id="second") for reward in (0.25, 0.75, 1.0)]
        uncommitted.append(_play_episode(client, 0.5, task_id="alone"))
        unrewarded = _complete(client)
        totals = client.metrics()
    _pack(project, archive)
    served = {"uncommitted": uncommitted, "unrewarded": unrewarded, "totals": totals, "routes": routes}
    return _read_run(project, export_steps=[1]) | served


def _complete(client: tercet.Client) -> Json:
    """Ask for a completion, and return its id with the tokens of its prompt and reply."""
    reply = client.post(
        "/chat/completions",
        cast_to=dict[str, Any],
        body={"model": "any", "messages": PROMPT, "return_token_ids": True},
    )
    return {"id": reply["id"], "tokens": reply["prompt_token_ids"] + reply["choices"][0]["token_ids"]}


def _play_episode(client: tercet.Client, reward: float, task_id: str) -> Json:
    completion = _complete(client)
    client.feedback(reward, completion["id"], task_id=task_id)
    return completion | {"reward": reward, "task_id": task_id}


def _call_routes(url: str, earlier_feedback: Json, completion_id: str) -> list[Json]:
    """Call every route of docs/serve.md, and return each request with the fields of its answer."""
    bodies: dict[str, Json | None] = {
        "/chat/completions": {"model": "any", "messages": PROMPT},
        "/completions": {"model": "any", "prompt": "1 + 1"},
        "/feedback": earlier_feedback | {"msg_ids": [completion_id]},  # feedback can be sent again at any time
        "/commit": {},
        "/metrics": None,
        "/health": None,
        "/models": None,
        "/models/model": None,
    }
    routes = []
    for prefix in ("", "/v1"):
        for path, body in bodies.items():
            data = None if body is None else json.dumps(body).encode()
            request = urllib.request.Request(url + prefix + path, data, {"content-type": "application/json"})
            with urllib.request.urlopen(request) as answer:
                fields = sorted(json.load(answer))
            routes.append({"method": request.get_method(), "path": prefix + path, "body": body, "fields": fields})
    return routes


def record_buffer(project: Path, archive: Path) -> Json:
    """A buffer alone. Its reader has acknowledged one batch, has been sent a second, and has not seen the rest."""
    (project / "config.yaml").write_text(yaml.safe_dump({"run_dir": "run", "buffer": {"vocab_size": 100}}))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = ("buffer", "config.yaml", "--listen", address)
    reader_settings: Json = {"tables": "demo", "name": "learner", "batch_size": 2}

    with _until_killed(project, *command):
        with BufferWriter(address, "demo") as writer:
            writer.write(_groups_of_every_kind())
        with BufferReader(address, **reader_settings) as reader:
            reader.acknowledge(reader.read())
            reader.read()
    _pack(project, archive)

    status = _status(project)
    with _until_killed(project, *command), BufferReader(address, **reader_settings) as reader:
        batches = json.loads(json.dumps(list(reader), default=_as_json))
    return {"status": status, "reader": reader_settings, "batches": batches}


def _groups_of_every_kind() -> list[Group]:
    def experience(last_token: int, **fields: Any) -> Experience:
        return Experience([1, 5, 9, last_token], prompt_length=2, **fields)

    sampled: Json = {"logprobs": [-0.5, -1.25], "version": 3, "temperature": 0.7, "finish_reason": "length"}
    turns = [
        experience(16, **sampled, reward=1.0, rewards={"correct": 1.0, "judge": None}, episode=0, turn=0),
        Experience([1, 5, 9, 7, 17], [0, 1, 0, 0, 1], **sampled, reward=1.0, episode=0, turn=1),
        experience(18, **sampled, reward=-0.5, episode=1, info={"note": "déjà vu", "calls": [1, {"ok": True}]}),
    ]
    return [
        Group([experience(10)], id="acknowledged-1"),
        Group([experience(11)], id="acknowledged-2"),
        Group([experience(12, role="demonstration")], id="demonstration"),
        Group([experience(13, role="chosen"), experience(14, role="rejected")], id="pair", task_id=7),
        Group([experience(15, **sampled, reward=0.5)], id="lone", baseline=0.25, baseline_scale=2.0),
        Group(turns, id="turns", task_id="task-1", metrics={"tool_calls": 2.0}),
        Group([experience(19, **sampled)], id="unscored", error="the reward timed out"),
    ]


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else vars(value)


def _save_tiny_model(folder: Path) -> None:
    special = ["<s>", "</s>", "<unk>", "<user>", "<assistant>"]
    pieces = [*special, *string.digits, *string.ascii_lowercase, *" +?."]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        unk_token="<unk>",
        extra_special_tokens=special[3:],
        chat_template="<s>{% for message in messages %}<{{ message.role }}>{{ message.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{% endif %}",
    ).save_pretrained(folder)

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=len(pieces),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=512,
        tie_word_embeddings=True,
        initializer_range=0.2,
        bos_token_id=0,
        eos_token_id=1,
        pad_token_id=1,
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def _read_run(project: Path, export_steps: list[int]) -> Json:
    """Return what this release's commands find in a run folder."""
    return {
        "status": _status(project),
        "dump": [json.loads(line) for line in _tercet(project, "dump", "run").splitlines()],
        "metrics": _metrics(project),
        "exports": [_probe_export(project, step) for step in export_steps],
    }


@torch.no_grad()
def _probe_export(project: Path, step: int) -> Json:
    _tercet(project, "export", "run", f"export-{step}", "--step", str(step), "--merge")
    model = transformers.AutoModelForCausalLM.from_pretrained(project / f"export-{step}")
    tokens = torch.tensor(PROBE_TOKENS)  # [length]
    logprobs = model(tokens[None]).logits[0, :-1].log_softmax(-1)  # [length - 1, vocabulary]
    return {"step": step, "tokens": PROBE_TOKENS, "logprobs": logprobs.gather(1, tokens[1:, None])[:, 0].tolist()}


def _tercet(project: Path, *arguments: str) -> str:
    return subprocess.run([*TERCET, *arguments], cwd=project, check=True, stdout=subprocess.PIPE, text=True).stdout


def _status(project: Path) -> Json:
    status: Json = json.loads(_tercet(project, "status", "run", "--json"))
    return status


def _metrics(project: Path) -> list[Json]:
    path = project / "run/metrics.jsonl"
    whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in whole_lines]


def _base_url(project: Path) -> str | None:
    path = project / "run/services.json"
    services = json.loads(path.read_text()) if path.exists() else []
    return next((service["address"] for service in services if service["name"] == "http"), None)


def _wait_for(condition: Callable[[], Any], what: str, timeout_s: float = 180) -> Any:
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise SystemExit(f"Timed out waiting for {what}.")
        time.sleep(0.2)
    return result


@contextmanager
def _until_killed(project: Path, *arguments: str) -> Iterator[None]:
    """Run a command during the block, then kill it and all its processes, so that none tidies up."""
    launcher = psutil.Popen([*TERCET, *arguments], cwd=project)
    try:
        yield
    finally:
        processes = [launcher, *launcher.children(recursive=True)]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=5)
        (project / "run/services.json").unlink(missing_ok=True)


def _pack(project: Path, archive: Path) -> None:
    """Write the project to an archive that does not say who made it, or where Tercet was installed."""
    private_paths = [str(Path.home()), sys.prefix, str(Path(tercet.__file__).parent), str(Path(__file__).parents[1])]

    def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if any(Path(member.name).match(pattern) for pattern in LEFT_OUT):
            return None
        content = (project / member.name).read_bytes() if member.isfile() else b""
        for path in private_paths:
            if os.fsencode(path) in content:
                raise SystemExit(f"{member.name} names {path}, so it cannot be published.")
        member.uid = member.gid = 0
        member.uname = member.gname = ""
        return member

    with tarfile.open(archive, "w:xz") as tar:
        tar.add(project, arcname=".", filter=anonymous)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="a new folder, named for the release's commit")
    out = parser.parse_args().out.absolute()
    if out.exists():
        raise SystemExit(f"{out} already exists. A release is recorded once.")
    out.mkdir(parents=True)
    os.environ.pop("TERCET_TOKEN", None)
    print(f"Recording Tercet {tercet.__version__} from {Path(tercet.__file__).parent}")

    surface = yaml.safe_dump(describe_surface(), default_flow_style=None, sort_keys=False, width=1000)
    (out / "surface.yaml").write_text(surface)
    recorders = {"grpo": record_grpo, "lora": record_lora, "served": record_served, "buffer": record_buffer}
    for name, record in recorders.items():
        # Not under TMPDIR, which may hold a user's name: a run folder remembers where it was.
        with tempfile.TemporaryDirectory(prefix="tercet-", dir="/tmp") as folder:
            project = Path(folder).resolve()
            recorded = {"folder": str(project)} | record(project, out / f"{name}.tar.xz")
        (out / f"{name}.json").write_text(_one_item_a_line(recorded))


def _one_item_a_line(recorded: Json) -> str:
    """Return JSON with a line for each key, and for each object in a key's list."""
    lines = []
    for key, value in recorded.items():
        text = json.dumps(value)
        if isinstance(value, list) and isinstance(value[0], dict):
            text = "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]"
        lines.append(f' "{key}": {text}')
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    main()
