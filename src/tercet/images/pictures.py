"""An image file: its name in a run, its limits, and its pixels."""

import hashlib
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image, ImageOps

from tercet.errors import TercetError, first_line
from tercet.records.wire import MAX_IMAGES as MAX_IMAGES

MAX_BYTES = 20 << 20
MAX_PIXELS = 1 << 25  # an 8K screen
# Pillow reads many more, some by running other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


class ImageError(TercetError):
    """An image that cannot be used. The message says why, and has no full stop."""


def digest_of(data: bytes) -> str:
    """The name of an image in a run: the SHA-256 of its file, in hex."""
    return hashlib.sha256(data).hexdigest()


def check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise ImageError(f"an image has {size:,} bytes; the limit is {MAX_BYTES:,}")


def check_count(count: int) -> None:
    if count > MAX_IMAGES:
        raise ImageError(f"there are {count:,} images; the limit for one sequence is {MAX_IMAGES}")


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
    except Image.UnidentifiedImageError:
        raise ImageError(f"an image is in none of the formats {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError:
        raise ImageError(f"an image has more pixels than the limit of {MAX_PIXELS:,}") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise ImageError(f"an image is damaged: {first_line(error)}") from None
