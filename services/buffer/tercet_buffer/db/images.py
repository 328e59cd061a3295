"""Image files, each stored once under its hash, for as long as a group or a completion names it."""

import time
from collections.abc import Iterable, Mapping, Sequence

import sqlalchemy as sa

from tercet_buffer.db.schema import image_files, image_uses, images

# The tables whose rows name images.
GROUPS = "groups"
COMPLETIONS = "completions"

_SWEPT_AT_A_TIME = 500


def renew(db: sa.Connection, digest: str) -> bool:
    """Note that an image is about to be named. Returns whether it is stored."""
    return bool(db.execute(images.update().filter_by(digest=digest).values(touched_at=time.time())).rowcount)


def add(db: sa.Connection, files: Mapping[str, bytes]) -> None:
    """Store files under their digests, or renew those that are there."""
    for digest, data in files.items():
        if not renew(db, digest):
            db.execute(images.insert(), {"digest": digest, "touched_at": time.time()})
            db.execute(image_files.insert(), {"digest": digest, "data": data})


def has(db: sa.Connection, digest: str) -> bool:
    return db.scalar(sa.select(images.c.digest).filter_by(digest=digest)) is not None


def load(db: sa.Connection, digest: str) -> bytes | None:
    return db.scalar(sa.select(image_files.c.data).filter_by(digest=digest))


def load_all(db: sa.Connection, digests: Iterable[str]) -> dict[str, bytes]:
    """The files of those that are stored."""
    return {digest: data for digest in digests if (data := load(db, digest))}


def hold(db: sa.Connection, holder: str, serial: int, digests: Iterable[str]) -> None:
    """Record that a row of `GROUPS` or `COMPLETIONS` names some stored images."""
    if rows := [{"holder": holder, "serial": serial, "digest": digest} for digest in set(digests)]:
        db.execute(image_uses.insert(), rows)


def let_go(db: sa.Connection, holder: str, serials: Sequence[int]) -> None:
    """Forget what some rows named, as they are deleted."""
    theirs = (image_uses.c.holder == holder) & image_uses.c.serial.in_(serials)
    named = sa.select(image_uses.c.digest).where(theirs)
    db.execute(images.update().where(images.c.digest.in_(named)).values(touched_at=time.time()))
    db.execute(image_uses.delete().where(theirs))


def touched_before(db: sa.Connection, moment: float) -> list[str]:
    """Some of the images that `sweep` has yet to look at."""
    return list(db.scalars(sa.select(images.c.digest).where(images.c.touched_at < moment).limit(_SWEPT_AT_A_TIME)))


def sweep(db: sa.Connection, digests: Sequence[str]) -> None:
    """Delete those of some images that nothing names. The others are not looked at again until they are touched."""
    named = set(db.scalars(sa.select(image_uses.c.digest).where(image_uses.c.digest.in_(digests)).distinct()))
    db.execute(images.update().where(images.c.digest.in_(named)).values(touched_at=None))
    for table in (image_files, images):
        db.execute(table.delete().where(table.c.digest.in_(set(digests) - named)))
