"""Images on the fast path. The model's own processor and tower run once for an image, and passes take the result."""

import dataclasses
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tercet.config.model import ModelConfig
from tercet.images.pictures import ImageError
from tercet.images.processor import Processor
from tercet.models import CausalLM
from tercet.models.image_features import AXES, Features, features_of
from tercet.models.towers import towers_of
from tercet.models.transfers import upload
from tercet.models.trees import Block, Ints, Segment, positions_of
from tercet.records.experience import PlacedImage

PLAIN_PATH_IS_BLIND = "there is an image, and this model runs with its own attention, where Tercet passes no images"

_CACHED_BYTES = 256 << 20


@dataclass(frozen=True, eq=False)
class ImageSpan:
    """An image, with the positions of its placeholders in a sequence."""

    image: PlacedImage
    positions: Ints
    token: int  # the placeholders' id


def spans_of(tokens: Ints, images: Sequence[PlacedImage]) -> list[ImageSpan]:
    return [ImageSpan(image, image.positions(tokens.astype(np.int32)), int(tokens[image.start])) for image in images]


def marked(tokens: Ints, spans: Sequence[ImageSpan]) -> Ints:
    """The tokens with a negative number, made from its digest, for each image's placeholders.

    All images of one size have the same ids. Marked, two sequences share a prefix only if they share its images.
    """
    if not spans:
        return tokens
    result = tokens.astype(np.int64)
    for span in spans:
        result[span.positions] = -1 - int(span.image.digest[:15], 16)
    return result


class ImageInputs(NamedTuple):
    """The images of one pass."""

    places: Tensor  # [placeholders]
    embeddings: Tensor  # as in `Features`


class Inputs(NamedTuple):
    """What a pass over some segments takes."""

    tokens: Ints
    positions: Ints  # [tokens], or [axes, tokens]
    segments: Sequence[Segment]
    images: ImageInputs | None


class Vision:
    """Puts images into the passes of a model on the fast path. It does nothing until it meets one."""

    def __init__(self, config: ModelConfig, model: CausalLM) -> None:
        self._config, self._model = config, model
        self._cache: OrderedDict[str, Features] = OrderedDict()  # least recently used first
        self._cached_bytes = 0
        self._towers = list(towers_of(model).values())
        model.get_decoder().register_forward_pre_hook(_put_images_in, with_kwargs=True)

    def trained_weights(self) -> list[Tensor]:
        """The towers' weights that get a gradient."""
        return [weight for tower in self._towers for weight in tower.parameters() if weight.requires_grad]

    def note_new_weights(self) -> None:
        if not self._config.freeze_vision:
            self._cache.clear()
            self._cached_bytes = 0

    def inputs(self, tokens: Ints, segments: Sequence[Segment], spans: Sequence[Sequence[ImageSpan]]) -> Inputs:
        """Prepare a pass over marked tokens. `spans` has, for each segment, all the images of its sequence."""
        if not any(spans):
            return Inputs(tokens, positions_of(segments), segments, None)
        distinct = {span.image.digest: span.image for own in spans for span in own}
        features = {digest: self.features(image) for digest, image in distinct.items()}
        tokens = tokens.copy()
        positions, with_blocks, places, embeddings = [], [], [], []
        start = 0
        for segment, own_spans in zip(segments, spans, strict=True):
            seen = [(span, features[span.image.digest]) for span in own_spans]
            positions.append(_grid_positions(len(segment.keys), seen)[:, segment.first_position :])
            blocks: list[Block] = []
            for span, own in seen:
                if segment.first_position <= span.positions[0] < len(segment.keys):  # a segment never splits an image
                    places.append(start + span.positions - segment.first_position)
                    tokens[places[-1]] = span.token
                    embeddings.append(own.embeddings)
                    blocks += _blocks(span.positions, own.whole_in)
            with_blocks.append(dataclasses.replace(segment, blocks=tuple(blocks)))
            start += segment.length
        on_axes = np.concatenate(positions, axis=1)
        has_grid = any(own.offsets is not None for own in features.values())
        images = None
        if places:
            images = ImageInputs(upload(np.concatenate(places), embeddings[0].device), torch.cat(embeddings, dim=1))
        return Inputs(tokens, on_axes if has_grid else on_axes[0], with_blocks, images)

    def shift(self, spans: Sequence[ImageSpan]) -> int:
        """How far the positions of text after these images are from the usual."""
        return sum(self.features(span.image).shift for span in spans)

    def features(self, image: PlacedImage) -> Features:
        """Run the processor and the tower on an image, unless they are frozen and that was done lately."""
        if self.trained_weights():
            features = self._compute(image)
        else:
            features = self._cache.get(image.digest) or self._compute_and_keep(image)
            self._cache.move_to_end(image.digest)
        count = features.embeddings.shape[1]
        if count != image.count:
            raise ImageError(f"an image has {image.count:,} placeholders, and the model's processor makes {count:,}")
        return features

    @cached_property
    def _processor(self) -> Processor:
        return Processor(self._config)

    @torch.no_grad()
    def _compute_and_keep(self, image: PlacedImage) -> Features:
        features = self._compute(image)
        while self._cache and self._cached_bytes + features.embeddings.nbytes > _CACHED_BYTES:
            _, oldest = self._cache.popitem(last=False)
            self._cached_bytes -= oldest.embeddings.nbytes
        self._cache[image.digest] = features
        self._cached_bytes += features.embeddings.nbytes
        return features

    def _compute(self, image: PlacedImage) -> Features:
        assert image.data is not None, "an image is fetched before a model needs it"
        return features_of(self._model, self._processor, image.data)


def vision_of(config: ModelConfig, model: CausalLM) -> Vision | None:
    """A `Vision` for a model that has a tower."""
    return Vision(config, model) if towers_of(model) else None


def _blocks(positions: Ints, whole_in: tuple[bool, ...]) -> list[Block]:
    """A block for each unbroken run of an image's placeholders, in each kind of layer that sees it whole."""
    runs = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
    return [Block(int(run[0]), int(run[-1]) + 1, windowed) for run in runs for windowed in whole_in]


def _grid_positions(length: int, images: Sequence[tuple[ImageSpan, Features]]) -> Ints:
    """The positions of a sequence's first tokens, on each axis: [axes, length]."""
    positions = np.tile(np.arange(length), (AXES, 1))
    for span, features in images:
        first, end = span.positions[0], span.positions[-1] + 1
        if features.offsets is not None and first < length:
            positions[:, first:end] = positions[0, first] + features.offsets[:, :-1]
            positions[:, end:] += features.shift
    return positions


def _put_images_in(_module: Any, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Before the language layers: replace the placeholders' embeddings with those of the pass's images."""
    images: ImageInputs | None = options.pop("tercet_images", None)
    if images is not None:
        first, *deep = images.embeddings
        embedded = options["inputs_embeds"]
        options["inputs_embeds"] = embedded.index_copy(1, images.places, first[None].to(embedded.dtype))
        if deep:
            is_image = embedded.new_zeros(embedded.shape[:2], dtype=torch.bool).index_fill_(1, images.places, True)
            options |= {"visual_pos_masks": is_image, "deepstack_visual_embeds": deep}
    return arguments, options
