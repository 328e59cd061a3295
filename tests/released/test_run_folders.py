"""What a release stored opens whole, and its runs go on from where they were killed.

This version may draw other samples and round differently, so new tokens and exact weights are never compared.
"""

import json

import httpx2
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import tercet
from released.recordings import RELEASES, lost_or_changed, unpacked
from support.models import plain_logprobs
from support.servers import serve

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)

# `actor/logprob_gap` when the trainer has the weights that sampled: rounding error, by `model.dtype`.
BFLOAT16_GAP, FLOAT32_GAP = 0.1, 0.001


@pytest.mark.parametrize("name", ["grpo", "lora", "served"])
def test_status_dump_and_export_give_what_the_release_gave(release, name, tmp_path):
    with unpacked(release, name, tmp_path) as (project, recorded):
        assert lost_or_changed(recorded["status"], project.status()) == []

        # Each command spends seconds on imports, so they run side by side.
        exports = [
            project.launch("export", "run", f"export-{export['step']}", "--step", str(export["step"]), "--merge")
            for export in recorded["exports"]
        ]
        assert lost_or_changed(recorded["dump"], project.dump()) == []
        for process, export in zip(exports, recorded["exports"], strict=True):
            project.finish(process)
            model = AutoModelForCausalLM.from_pretrained(tmp_path / f"export-{export['step']}")
            assert plain_logprobs(model, export["tokens"]).tolist() == pytest.approx(export["logprobs"], abs=1e-3)


def test_a_grpo_run_resumes_from_its_checkpoint_and_its_deltas(release, tmp_path):
    with unpacked(release, "grpo", tmp_path) as (project, recorded):
        killed_at = recorded["status"]["step"]
        assert list(project.run_dir.glob(f"versions/step-{killed_at:06d}.*.delta"))
        spoil_the_untrained_model(project)
        project.run()
        check_finished_whole(project, recorded, BFLOAT16_GAP)
        check_trained_further(AutoModelForCausalLM.from_pretrained(project.run_dir / "final").float(), recorded)


def test_a_lora_run_resumes_from_its_adapter(release, tmp_path):
    with unpacked(release, "lora", tmp_path) as (project, recorded):
        project.run()
        check_finished_whole(project, recorded, FLOAT32_GAP)
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
        model.load_adapter(str(project.run_dir / "final"))
        check_trained_further(model, recorded)


def spoil_the_untrained_model(project):
    """Zero the weights in `model.path`, so that only the run folder can give the trained ones."""
    path = project.folder / "model/model.safetensors"
    zeros = {name: torch.zeros_like(tensor) for name, tensor in load_file(path).items()}
    save_file(zeros, path, metadata={"format": "pt"})


def check_finished_whole(project, recorded, rounding_gap):
    killed_at, steps = recorded["status"]["step"], recorded["status"]["steps"]
    assert max(recorded["status"]["checkpoints"]) < killed_at < steps
    status = project.status()
    assert (status["state"], status["step"]) == ("finished", steps)

    metrics = project.metrics()
    assert [line["step"] for line in metrics] == list(range(1, steps + 1))
    assert lost_or_changed(recorded["metrics"], metrics[:killed_at]) == []

    dump = project.dump()
    assert lost_or_changed(recorded["dump"], dump[: len(recorded["dump"])]) == []
    samples_per_step = len(recorded["dump"]) // killed_at
    assert [line["step"] for line in dump] == [step for step in range(1, steps + 1) for _ in range(samples_per_step)]

    # The project's reward function notes each task that it scores.
    scored_tasks = sorted(map(int, (project.folder / "scored.txt").read_text().split()))
    assert scored_tasks == recorded["tasks_left"]

    # The release sampled one group of the next step, and this version the other. The trainer agrees with both only if
    # it restored the weights and the optimiser and replayed the later steps, and the explorer read the stored version.
    assert metrics[killed_at]["actor/logprob_gap"] < rounding_gap


@torch.no_grad()
def check_trained_further(final_model, recorded):
    """The final model has moved on from the newest stored one, but still resembles it."""
    newest = recorded["exports"][-1]
    stored, final = torch.tensor(newest["logprobs"]), plain_logprobs(final_model, newest["tokens"])
    assert (final - stored).abs().mean() > 0.001
    assert torch.corrcoef(torch.stack([stored, final]))[0, 1] > 0.5


def test_a_served_run_trains_on_its_uncommitted_feedback_and_keeps_its_routes(release, tmp_path):
    with unpacked(release, "served", tmp_path) as (project, recorded):
        spoil_the_untrained_model(project)
        client = serve(project)
        next_step = recorded["status"]["step"] + 1
        client.wait_for_version(next_step - 1)
        assert recorded["totals"]["rollout/waiting_episode_count"] == len(recorded["uncommitted"])
        assert lost_or_changed(recorded["totals"], client.metrics()) == []

        late = recorded["unrewarded"] | {"reward": -1.0, "task_id": "late"}
        assert client.feedback(late["reward"], late["id"], task_id=late["task_id"])["trainable"]
        episodes = [*recorded["uncommitted"], late]
        commit = client.commit()
        assert (commit["explore_step_num"], commit["episodes"]) == (next_step, len(episodes))
        client.wait_for_version(next_step)
        project.wait_for_step(next_step)

        *old_metrics, new_metrics = project.metrics()
        assert lost_or_changed(recorded["metrics"], old_metrics) == []
        assert new_metrics["actor/grad_norm"] > 0
        assert new_metrics["actor/logprob_gap"] < FLOAT32_GAP  # so the trainer has the weights that sampled these

        dump = project.dump()
        old_lines, new_lines = dump[: len(recorded["dump"])], dump[len(recorded["dump"]) :]
        assert lost_or_changed(recorded["dump"], old_lines) == []
        trained = [(line["info"]["msg_ids"], line["task_id"], line["reward"], line["tokens"]) for line in new_lines]
        rewarded = [([episode["id"]], episode["task_id"], episode["reward"], episode["tokens"]) for episode in episodes]
        assert sorted(trained) == sorted(rewarded)

        url = project.services("http")[0]["address"]
        assert broken_routes(url, recorded["routes"]) == []
        never_served = {"method": "GET", "path": "/never-served", "body": None, "fields": []}
        never_answered = {"method": "GET", "path": "/health", "body": None, "fields": ["never_answered"]}
        assert broken_routes(url, [never_served, never_answered]) == [
            "GET /never-served answers 404",
            "GET /health lacks never_answered",
        ]


def broken_routes(url, routes):
    problems = []
    for route in routes:
        name = f"{route['method']} {route['path']}"
        answer = httpx2.request(route["method"], url + route["path"], json=route["body"], timeout=60)
        if answer.status_code == 200:
            problems += [f"{name} lacks {field}" for field in route["fields"] if field not in answer.json()]
        else:
            problems.append(f"{name} answers {answer.status_code}")
    return problems


def test_a_buffer_gives_its_groups_whole_from_where_the_reader_stood(release, tmp_path):
    with unpacked(release, "buffer", tmp_path) as (project, recorded):
        assert lost_or_changed(recorded["status"], project.status()) == []
        _, address = project.start_buffer()
        with tercet.BufferReader(address, **recorded["reader"]) as reader:
            batches = json.loads(json.dumps(list(reader), default=as_json))
        assert batches[0]["number"] == 2  # the first was acknowledged, and the second only sent
        assert lost_or_changed(recorded["batches"], batches) == []

        experience = tercet.Experience([1, 2, 3], prompt_length=1)
        with tercet.BufferWriter(address, recorded["reader"]["tables"]) as writer:
            assert writer.write(tercet.Group([experience], id=batches[0]["groups"][0]["id"])) == 0
            assert writer.write(tercet.Group([experience], id="new")) == 1


def as_json(value):
    if hasattr(value, "tolist"):
        return value.tolist()
    return {name: getattr(value, name) for name in dir(value) if is_data(name, getattr(value, name))}


def is_data(name, value):
    return not name.startswith("_") and not callable(value)
