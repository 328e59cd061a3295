"""An image file: its name in a run, its limits, and its pixels."""

import base64
import hashlib
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from PIL import Image, ImageOps, UnidentifiedImageError

from tercet.errors import TercetError, first_line
from tercet.records.wire import MAX_IMAGES as MAX_IMAGES

MAX_BYTES = 20 << 20
MAX_PIXELS = 1 << 25  # an 8K screen
# Of all the images in one row, request or sequence:
MAX_TOTAL_BYTES = 64 << 20
MAX_TOTAL_PIXELS = 1 << 27
# Pillow reads many more, some by running other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


class ImageError(TercetError):
    """An image that cannot be used. The message says why, and has no full stop."""


@dataclass(frozen=True)
class Picture:
    """An image file that a row or a message holds."""

    digest: str
    data: bytes | None = field(default=None, compare=False, repr=False)  # None if it is only named
    path: str | None = field(default=None, compare=False)  # as its row spells it, if it was read from a file

    @classmethod
    def of(cls, data: bytes, path: str | None = None) -> "Picture":
        """Name a file. Raises ImageError if its header is not an image's, or is past a limit."""
        media_type(data)
        return cls(digest_of(data), data, path)


def digest_of(data: bytes) -> str:
    """The name of an image in a run: the SHA-256 of its file, in hex."""
    return hashlib.sha256(data).hexdigest()


def check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise ImageError(f"an image has {size:,} bytes; the limit is {MAX_BYTES:,}")


def check_count(count: int) -> None:
    if count > MAX_IMAGES:
        raise ImageError(f"there are more than {MAX_IMAGES} images, which is the limit for one sequence")


def check_total_bytes(files: Sequence[bytes]) -> None:
    if sum(map(len, files)) > MAX_TOTAL_BYTES:
        raise ImageError(f"the images have more than {MAX_TOTAL_BYTES:,} bytes together, which is the limit")


def check_totals(files: Sequence[bytes]) -> None:
    """Raise if some images are too much together. It reads only their headers."""
    check_count(len(files))
    check_total_bytes(files)
    pixels = 0
    for data in files:
        with _opened(data) as image:
            pixels += image.width * image.height
    if pixels > MAX_TOTAL_PIXELS:
        raise ImageError(f"the images have {pixels:,} pixels together; the limit is {MAX_TOTAL_PIXELS:,}")


def data_url(data: bytes) -> str:
    return f"data:{media_type(data)};base64,{base64.b64encode(data).decode()}"


def media_type(data: bytes) -> str:
    """A file's type, such as `image/png`. It reads only the header, and raises ImageError if that is past a limit."""
    with _opened(data) as image:
        return "image/jpeg" if image.format == "MPO" else f"image/{image.format}".lower()  # a camera's JPEG


def decode(data: bytes) -> Image.Image:
    """A file's first frame in RGB: upright, as its EXIF tag says, and on white where it is transparent."""
    with _opened(data) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I;16"):  # a plain conversion would clip it to white
            image = image.convert("I").point(lambda level: level / 256)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def encode(image: Image.Image) -> bytes:
    """A picture in memory as a PNG file."""
    _check_pixels(image)
    upright = ImageOps.exif_transpose(image)
    if upright.mode not in ("1", "L", "LA", "I;16", "P", "RGB", "RGBA"):  # those that PNG has
        upright = upright.convert("RGB")
    file = io.BytesIO()
    upright.save(file, "PNG")
    return file.getvalue()


def _check_pixels(image: Image.Image) -> None:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise ImageError(f"an image has {image.width:,} by {image.height:,} pixels; the limit is {MAX_PIXELS:,} in all")


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    """Open a file that is within the limits. Whatever is wrong with it, now or in the block, is an ImageError."""
    check_bytes(len(data))
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(data), formats=FORMATS)
        _check_pixels(image)
        yield image
    except ImageError:
        raise
    except UnidentifiedImageError:
        raise ImageError(f"an image is in none of the formats {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError:
        raise ImageError(f"an image has more pixels than the limit of {MAX_PIXELS:,}") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise ImageError(f"an image is damaged: {first_line(error)}") from None
