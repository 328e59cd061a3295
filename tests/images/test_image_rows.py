"""From a task file's images to a prompt, and to what rewards get."""

import asyncio
import base64
import json

import pyarrow.parquet
import pytest

from support.vision import as_url, image_part, picture, text_part
from tercet.data.sets import TaskSet
from tercet.data.tasks import TaskReader
from tercet.errors import TercetError
from tercet.launch.preflight import rows_of
from tercet.rewards.scoring import EpisodeOutput, Scorer, TrainerState
from tercet.workflows.tools import ToolLoop

A, B = picture(1), picture(2)
BARE = {"type": "image"}


def user(*content):
    parts = [text_part(part) if isinstance(part, str) else part for part in content]
    return {"role": "user", "content": [image_part(part) if isinstance(part, bytes) else part for part in parts]}


@pytest.fixture
def read(project, seeing_folder):
    """Gives a reader, and the first row as a worker would get it."""
    project.set(model={"path": str(seeing_folder())}, tasks={"path": "data/train.jsonl"})
    (project.folder / "data").mkdir()
    for name, data in {"a.png": A, "b.png": B, "no-suffix": A, "bad.png": b"text"}.items():
        (project.folder / "data" / name).write_bytes(data)

    def read(row, *overrides):
        project.write_tasks("data/train.jsonl", [row])
        config = project.config(*overrides)
        ((_, stored),) = rows_of(TaskSet(config.train_sources[0], "tasks"), 1)
        return TaskReader(config, config.train_sources[0]), stored

    return read


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "q", "image": "a.png"}, user(A, "q")),
        ({"prompt": "q", "Image": "no-suffix"}, user(A, "q")),
        ({"prompt": "q", "images": '["a.png", "b.png"]'}, user(A, B, "q")),
        (
            {"prompt": "q", "image_1": as_url(A), "image_2": base64.b64encode(B).decode(), "image_3": None},
            user(A, B, "q"),
        ),
        ({"prompt": "x<image>y<image>", "images": [{"image": "a.png"}, {"path": "b.png"}]}, user("x", A, "y", B)),
        ({"prompt": [user("q", BARE, "<image>")], "images": ["b.png"]}, user("q", B, "<image>")),
        ({"prompt": [user({"type": "image", "image": "a.png"}, BARE)], "image": "b.png"}, user(A, B)),
        ({"prompt": json.dumps([user("q", {"type": "image", "url": "a.png"})])}, user("q", A)),
        ({"prompt": [user(A, "q")], "images": ["a.png"]}, user(A, "q")),
        ({"messages": [{"role": "user", "content": "q", "images": ["a.png"]}]}, user(A, "q")),
        ({"conversations": [{"from": "human", "value": "<image>\nq"}], "image": "a.png"}, user(A, "\nq")),
    ],
)
def test_each_layout_puts_its_images_in_place(read, row, expected):
    reader, stored = read(row)
    assert reader.prepare(stored)[0] == [expected] and reader.unused(stored) == []


def test_a_table_and_a_data_set_give_their_bytes(project, read):
    import datasets

    rows = [{"prompt": [{"role": "user", "content": "<image>q"}], "images": [{"bytes": A, "path": "gone.png"}]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), project.folder / "a.parquet")
    features = datasets.Features(prompt=datasets.Value("string"), picture=datasets.Image())
    saved = datasets.Dataset.from_list([{"prompt": "q", "picture": {"bytes": A, "path": None}}], features)
    saved.save_to_disk(project.folder / "saved")
    for source in ("{path: a.parquet}", f"{{dataset: {project.folder / 'saved'}}}"):
        project.set(tasks={})
        reader, stored = read({}, f"tasks={source}")
        assert reader.prepare(stored)[0] == [user(A, "q")]


def test_sft_and_dpo_rows_have_images_in_a_prompt_or_a_whole_conversation(read):
    reply, other = ({"role": "assistant", "content": text} for text in ("<image>", "no"))
    reader, stored = read({"messages": [user("q"), reply, user(BARE), reply], "images": ["a.png"]}, "algorithm=sft")
    assert reader.demonstrations(stored)[:2] == ("", {"demonstration": [user("q"), reply, user(A), reply]})
    reader, stored = read({"prompt": "q", "chosen": "a", "rejected": "b", "image": "a.png"}, "algorithm=dpo")
    assert reader.demonstrations(stored)[:2] == ([user(A, "q")], {"chosen": "a", "rejected": "b"})
    reader, stored = read(
        {"chosen": [user("q"), reply], "rejected": [user("q"), other], "image": "a.png"}, "algorithm=dpo"
    )
    assert reader.demonstrations(stored).replies == {"chosen": [user(A, "q"), reply], "rejected": [user(A, "q"), other]}


@pytest.mark.parametrize(
    ("row", "says"),
    [
        ({"prompt": "q", "image": "gone.png"}, "no image file .*data/gone.png"),
        ({"prompt": "q", "image": "bad.png"}, "bad.png: an image is in none of the formats"),
        ({"prompt": "q", "image": "https://images.invalid/a.png"}, "is a URL, and none is fetched"),
        ({"prompt": [user({"type": "image_url", "image_url": "data:image/png;base64,@"})]}, "not valid base64"),
        ({"prompt": "<image><image>", "image": "a.png"}, "marks 2 places for images, and its columns have 1 image"),
        ({"prompt": [user(BARE)]}, "marks 1 place for images, and its columns have 0 images"),
        ({"prompt": "q", "images": ["a.png"] * 65}, "more than 64 images"),
    ],
)
def test_a_bad_image_refuses_its_row(read, row, says):
    reader, stored = read(row)
    with pytest.raises(TercetError, match=says):
        reader.prepare(stored)


def test_map_gets_paths_and_pictures_and_may_return_either(project, read):
    code = """
    def both(row):
        return {"images": [row["image"].replace("c", "b"), row["img"].rotate(90, expand=True)], "image": None}
    """
    project.write("mapping.py", code)
    reader, stored = read({"prompt": "q", "image": "c.png", "img": as_url(A)}, "tasks.map=mapping.py:both")
    prompt, row = reader.prepare(stored)
    assert prompt[0]["content"][0] == image_part(B) and len(prompt[0]["content"]) == 3
    assert row["images"][1].data != A


def test_rewards_get_pictures_and_a_text_prompt_stays_text(project, read):
    code = """
    def score(prompts, completions, image, **kwargs):
        if isinstance(prompts[0], str):
            return [image[0].width + len(completions[0])]
        return [prompts[0][0]["content"][0]["image"].height + len(completions[0][0]["content"])]
    """
    project.write("sizes.py", code)
    for prompt, expected in (("q", 24 + 3), ([user("q")], 16 + 3)):
        reader, stored = read({"prompt": prompt, "image": "a.png"})
        scorer = Scorer(project.config("rewards=[{fn: 'sizes.py:score'}]"))
        scoring = scorer.score(*reader.prepare(stored), [EpisodeOutput("abc", [1], "stop")], TrainerState())
        assert asyncio.run(scoring).totals == [expected]


def test_a_tool_returns_an_image_whole_and_its_text_cut(project):
    project.write("camera.py", f"def look():\n    return ['a long text', {A!r}]")
    loop = ToolLoop([f"{project.folder}/camera.py:look"], max_result_chars=6)
    assert asyncio.run(loop._result("look", "{}")) == [text_part("a long"), image_part(A)]
