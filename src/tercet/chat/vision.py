"""Images in prompts: the tokens that stand for each, and where they are."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from tercet.config.model import ModelConfig
from tercet.images import pictures
from tercet.images.pictures import ImageError, Picture
from tercet.records.experience import PlacedImage

if TYPE_CHECKING:
    from tercet.images.processor import Processor


def _not_at_hand(digest: str) -> bytes:
    raise ImageError(f"the image {digest} is only named, and its file is not at hand")


class Vision:
    """Does to a prompt what the model's processor would. That is loaded at the first image.

    Its methods raise ImageError for an image that cannot be used, and for a model that cannot see.
    """

    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        self.fetch: Callable[[str], bytes] = _not_at_hand  # gives the file of an image that a message only names

    @cached_property
    def processor(self) -> "Processor":
        from tercet.images.processor import Processor

        return Processor(self._config)

    def with_files(self, images: Sequence[Picture]) -> list[Picture]:
        return [image if image.data else Picture(image.digest, self.fetch(image.digest)) for image in images]

    def expanded(self, text: str, images: Sequence[Picture]) -> str:
        """A chat template's text, with each image's own tokens in place of its marker."""
        first, *rest = text.split(self.processor.marker)
        if len(rest) != len(images):
            raise ImageError(
                f"The chat template writes `{self.processor.marker}` {len(rest)} times for {len(images)} images. It "
                "may take images only from the user, or the config may spell that marker."
            )
        images = self.with_files(images)
        pictures.check_totals([image.data or b"" for image in images])
        expansions = (self.processor.expansion(image.digest, image.data or b"") for image in images)
        return first + "".join(expansion.text + after for expansion, after in zip(expansions, rest, strict=True))

    def fits(self, tokens: Sequence[int], images: Sequence[Picture]) -> bool:
        """Whether a prompt has exactly its images' placeholders. A model may have sampled some more."""
        if not images:
            return True
        return list(tokens).count(self.processor.image_token) == sum(self._counts(self.with_files(images)))

    def placed(self, tokens: Sequence[int], images: Sequence[Picture]) -> tuple[PlacedImage, ...]:
        """Where a prompt's images are among its tokens."""
        if not images:
            return ()
        images = self.with_files(images)
        if not self.fits(tokens, images):
            raise ImageError("The prompt has other image tokens than its images need. The config may spell one.")
        positions = np.flatnonzero(np.asarray(tokens) == self.processor.image_token)
        placed, taken = [], 0
        for image, count in zip(images, self._counts(images), strict=True):
            placed.append(PlacedImage(image.digest, int(positions[taken]), count, image.data))
            taken += count
        return tuple(placed)

    def _counts(self, images: Sequence[Picture]) -> list[int]:
        return [self.processor.expansion(image.digest, image.data or b"").placeholders for image in images]
