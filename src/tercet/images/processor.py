"""The model's own processor, given one image at a time."""

from functools import lru_cache
from typing import Any, NamedTuple

import transformers
from PIL import Image

from tercet.config.model import ModelConfig
from tercet.errors import TercetError, did_you_mean, first_line
from tercet.images import pictures
from tercet.images.checkpoint import whole_model
from tercet.images.checkpoint import why_blind as why_blind
from tercet.images.pictures import ImageError

_REMEMBERED = 1 << 16  # images, and sizes of images


class Expansion(NamedTuple):
    """What stands for one image in a prompt."""

    text: str  # which the processor puts in place of the chat template's marker
    placeholders: int  # how many of its tokens are the image token


class Processor:
    """Turns an image into what the model takes. Creating one raises ImageError if the model cannot see."""

    def __init__(self, config: ModelConfig) -> None:
        if reason := why_blind(config):
            raise ImageError(f"there is an image, and {reason}")
        try:
            self._processor = _load(config)
        except (OSError, ValueError, LookupError, TypeError, ImportError, AttributeError) as error:
            cause = " ".join(str(error).split())  # transformers wraps its sentences over several lines
            raise TercetError(f"The processor of {config.path} cannot be loaded: {cause}") from None
        self.marker: str = getattr(self._processor, "image_token", "")  # what a chat template writes for an image
        if not self.marker:
            raise ImageError(f"there is an image, and the processor of {config.path} has no token for images")
        self.image_token: int = self._processor.image_token_ids[0]  # the id of a placeholder
        self.tokenizer: Any = self._processor.tokenizer
        self._options = config.processor_kwargs
        self._check_options()
        self._sizes: dict[str, tuple[int, int]] = {}  # by digest
        self._expansion_at = lru_cache(_REMEMBERED)(self._find_expansion)

    def inputs(self, data: bytes) -> dict[str, Any]:
        """The tensors for a batch of one sequence that is only this image, ready for `model(**inputs)`."""
        return dict(self._process(pictures.decode(data)))

    def expansion(self, digest: str, data: bytes) -> Expansion:
        """The text that stands for an image. It decodes each new image, so a damaged one is refused here."""
        if digest not in self._sizes:
            if len(self._sizes) >= _REMEMBERED:
                self._sizes.clear()
            self._sizes[digest] = pictures.decode(data).size
        return self._expansion_at(self._sizes[digest])

    def _find_expansion(self, size: tuple[int, int]) -> Expansion:
        """It depends only on an image's size, so a blank one serves."""
        processed = self._process(Image.new("RGB", size), return_text_replacement_offsets=True)
        [[replaced]] = processed["text_replacement_offsets"]
        return Expansion(replaced["replacement"], int((processed["input_ids"] == self.image_token).sum()))

    def _process(self, image: Image.Image, **options: Any) -> Any:
        try:
            return self._processor(
                images=[[image]],
                text=[self.marker],
                images_kwargs=dict(self._options),
                add_special_tokens=False,
                return_tensors="pt",
                **options,
            )
        except Exception as error:  # each model's processor has limits of its own, such as on the aspect ratio
            size = f"{image.width:,} by {image.height:,} pixels"
            raise ImageError(f"the model's processor refused an image of {size}: {first_line(error)}") from None

    def _check_options(self) -> None:
        known = self._processor.image_processor.valid_kwargs.__annotations__
        for name in self._options.keys() - known.keys():
            hint = did_you_mean(name, known)
            raise TercetError(f"model.processor_kwargs: the image processor has no `{name}`.{hint}")


def _load(config: ModelConfig) -> Any:
    source, revision = whole_model(config)
    options = {"revision": revision or "main", "trust_remote_code": config.trust_remote_code}
    try:
        return transformers.AutoProcessor.from_pretrained(source, **options)
    except ImportError:
        description = transformers.AutoConfig.from_pretrained(source, **options)
        kind = without_video(transformers.PROCESSOR_MAPPING[type(description)])
        return kind.from_pretrained(source, video_processor={}, **options)


def without_video(kind: Any) -> Any:
    """A processor class that takes `video_processor={}`. Video needs torchvision, and images only Pillow."""

    def check_part(self: Any, name: str, part: Any) -> None:
        if name != "video_processor":
            kind.check_argument_for_proper_class(self, name, part)

    return type(kind.__name__, (kind,), {"check_argument_for_proper_class": check_part})
