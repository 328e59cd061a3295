"""Refuse images that the ledger lacks, or that the run's model could not be trained on."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

import sqlalchemy as sa

from tercet.config.model import ModelConfig
from tercet.errors import TercetError
from tercet.images import checkpoint
from tercet.records.experience import Experience
from tercet.records.wire import MalformedError
from tercet_buffer.db import images

if TYPE_CHECKING:
    from tercet.images.processor import Processor


def check_stored(db: sa.Connection, experiences: Iterable[Experience]) -> None:
    for digest in {image.digest for experience in experiences for image in experience.images}:
        if not images.has(db, digest):
            raise MalformedError(f"it names the image {digest}, which is not stored. Send it first, with PutImage")


class ModelChecks:
    """Compares the places of images with what one model takes. Its methods raise MalformedError."""

    def __init__(self, model: ModelConfig) -> None:
        self._model = model

    def check_tokens(self, experiences: Iterable[Experience]) -> None:
        """Check that the model sees, and that each image starts at its image token."""
        for experience in experiences:
            for image in experience.images:
                if self._blindness:
                    raise MalformedError(f"it has an image, and {self._blindness}")
                found = experience.tokens[image.start]
                if self._image_token not in (None, found):
                    raise MalformedError(
                        f"an image starts at token {image.start}, whose id is {found}. "
                        f"The model's image token is {self._image_token}"
                    )

    def check_counts(self, db: sa.Connection, experiences: Iterable[Experience]) -> None:
        """Check that each image can be decoded, and has as many placeholders as the model's processor gives it.

        The first call loads the processor, which takes seconds.
        """
        claims = {(image.digest, image.count) for experience in experiences for image in experience.images}
        for digest, count in claims:
            try:
                needed = self._processor.expansion(digest, images.load(db, digest) or b"").placeholders
            except TercetError as error:
                raise MalformedError(f"the image {digest} cannot be used: {error}") from None
            if count != needed:
                raise MalformedError(f"the image {digest} has {count} placeholders, and the model gives it {needed}")

    @cached_property
    def _blindness(self) -> str | None:
        return checkpoint.why_blind(self._model)

    @cached_property
    def _image_token(self) -> int | None:
        return checkpoint.image_token(self._model)

    @cached_property
    def _processor(self) -> "Processor":
        from tercet.images.processor import Processor

        return Processor(self._model)
