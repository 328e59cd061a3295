"""Images on the wire and in the ledger: stored once, checked, and kept for as long as they are named."""

import json

import msgpack
import pytest

from support.ledgers import Bench, started
from support.vision import IMAGE_TOKEN, as_url, picture
from tercet import BufferReader, BufferWriter, TercetError
from tercet.config import save_config
from tercet.images.pictures import digest_of
from tercet.records import wire
from tercet.records.experience import Experience, Group, PlacedImage, join_turns
from tercet_buffer import client_tables
from tercet_buffer.db import schema
from tercet_buffer.reports import LedgerReader

A, B = picture(1), picture(2)


def seen(data=A, start=1, count=4, **fields):
    tokens = [0, *[IMAGE_TOKEN] * 4, 20, 21]
    image = PlacedImage(digest_of(data), start, count, data)
    return Experience(tokens, None, [-1.0], prompt_length=6, images=[image], reward=1, version=0, **fields)


def payload_of(experience, id="a", table="train"):
    return wire.encode_group(Group([experience], id, table))


def stored_images(bench):
    return {row.digest for row in bench.rows(schema.image_files)}


@pytest.fixture
def seeing(project, seeing_folder):
    project.set(model={"path": str(seeing_folder())})
    return project


def test_a_group_names_its_images_under_a_format_of_its_own():
    payload = payload_of(seen(routes=[65535]))
    (experience,) = wire.decode_group(payload).experiences
    assert experience.images == seen().images and experience.routes.tolist() == [0] * 6 + [65535]
    assert A not in payload and msgpack.unpackb(payload)["format"] == 2
    with pytest.raises(wire.MalformedError, match="format 2 if it has images"):
        wire.decode_group(msgpack.packb(msgpack.unpackb(payload) | {"format": 1}))


@pytest.mark.parametrize(
    ("place", "says"),
    [({"count": 5}, "5 placeholders"), ({"start": 99}, "and has 0"), ({"start": 6, "count": 1}, "mask should be 0")],
)
def test_an_image_that_is_placed_wrongly_is_malformed(place, says):
    with pytest.raises(wire.MalformedError, match=says):
        wire.decode_group(payload_of(seen(**place)))


def test_turns_with_the_same_ids_join_only_if_their_images_are_the_same():
    def later(data):
        return Experience([*seen().tokens, 9, 9], None, [-2.0], prompt_length=8, images=seen(data).images, routes=[7])

    (joined,) = join_turns([seen(routes=[5]), later(A)])
    assert joined.routes.tolist()[-3:] == [5, 0, 7] and len(join_turns([seen(), later(B)])) == 2


@pytest.mark.usefixtures("database")
def test_an_image_is_stored_once_and_kept_while_a_lease_or_a_group_needs_it(seeing, monkeypatch):
    monkeypatch.setattr(client_tables, "IMAGE_GRACE_S", 0.0)
    seeing.write_tasks("train.jsonl", [{"question": "q", "image": as_url(A)}] * 2)
    bench = started(seeing, "buffer.retention=0")
    claimed = bench.claim().assignments
    assert all(json.loads(task.task_json)["images"] == [digest_of(A)] and task.ByteSize() < 400 for task in claimed)
    bench.tables.put_image(digest_of(B), B)  # as from a tool
    bench.tables.maintain()
    assert digest_of(B) in stored_images(bench)
    bench.tables.put_image(digest_of(A), A)
    bench.send(*({b"group": payload_of(seen(), task.id), b"lease": task.lease.encode()} for task in claimed))
    bench.tables.maintain()
    assert stored_images(bench) == {digest_of(A)}
    with LedgerReader(bench.config) as ledger:
        assert ledger.batch(1).groups[0].experiences[0].images[0].data == A
    bench.record(1)
    bench.checkpoint(1)
    bench.tables.maintain()
    assert not stored_images(bench)


def test_a_written_group_needs_its_image_and_the_models_own_tokens(seeing, model_folder, monkeypatch):
    monkeypatch.chdir(seeing.folder)
    seeing.set(mode="train", tasks={"per_step": 1}, rewards=[])
    bench = Bench(seeing.config())
    bench.tables.put_image(digest_of(A), A)
    bench.tables.put_image(digest_of(A[:-40]), A[:-40])
    cases = {
        "is not stored": seen(B),
        "image token is 6": seen(start=5, count=1),
        "has 3 placeholders, and the model gives it 4": seen(count=3),
        "damaged": seen(A[:-40]),
    }
    for says, experience in cases.items():
        assert says in str(bench.tables.write([[payload_of(experience)]])[0])
    assert bench.tables.write([[payload_of(seen())]]) == [1]
    bench.ledger.maintain()

    save_config(bench.config)
    copy = Bench(seeing.config("run_dir=copy", "buffer.source=run"))
    copy.record(0)
    assert stored_images(copy) == {digest_of(A)} and copy.batch(1)
    with pytest.raises(TercetError, match="reads only text"):
        Bench(seeing.config("run_dir=blind", "buffer.source=run", f"model.path={model_folder}"))


def test_clients_write_and_read_images_with_their_groups(project):
    project.write("buffer.yaml", "run_dir: tables")
    _, address = project.start_buffer("buffer.yaml")
    with BufferWriter(address, "seen") as writer:
        assert writer.write([seen(A), seen(B), seen(A)]) == 3
        with pytest.raises(ValueError, match="none of the formats"):
            writer.write(seen(b"text"))
    with BufferReader(address, "seen", name="reader", batch_size=3) as reader:
        assert [group.experiences[0].images[0].data for group in reader.read().groups] == [A, B, A]
