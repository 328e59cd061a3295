"""Image files: how they are decoded, the ways in which they are given, and their limits."""

import base64
import io
import random

import numpy as np
import pytest
from PIL import Image

from support.vision import as_url, image_part, picture, text_part
from tercet.images import parts, pictures, sources
from tercet.images.files import FileCache
from tercet.images.pictures import ImageError

PNG = picture()


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def test_a_picture_is_turned_upright_and_put_on_white():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert pictures.decode(saved(Image.new("RGB", (8, 4)), "JPEG", exif=exif)).size == (4, 8)
    assert pictures.decode(saved(Image.new("RGBA", (2, 2), (0, 0, 0, 0)))).getpixel((0, 0)) == (255, 255, 255)
    assert pictures.decode(saved(Image.new("P", (2, 2)), transparency=0)).getpixel((0, 0)) == (255, 255, 255)
    assert pictures.decode(saved(Image.new("I;16", (2, 2), 0x8000))).getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize(
    ("data", "says"),
    [
        (b"<svg/>", "none of the formats"),
        (saved(Image.new("RGB", (2, 2)), "EPS"), "none of the formats"),
        (PNG[:-40], "damaged"),
        (saved(Image.new("1", (6000, 6000))), "6,000 by 6,000 pixels; the limit"),
        (PNG + bytes(pictures.MAX_BYTES), "bytes; the limit"),
    ],
    ids=["svg", "eps", "cut", "pixels", "bytes"],
)
def test_a_bad_file_is_refused_with_the_reason(data, says):
    with pytest.raises(ImageError, match=says):
        pictures.decode(data)


def test_many_images_are_limited_together():
    with pytest.raises(ImageError, match="pixels together"):
        pictures.check_totals([saved(Image.new("1", (5000, 5000)))] * 6)
    with pytest.raises(ImageError, match="more than 64 images"):
        pictures.check_totals([PNG] * 65)


@pytest.mark.parametrize("format", pictures.FORMATS)
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_decodes_or_is_refused(format):
    numbers, whole = random.Random(0), picture(format=format)
    for _ in range(50):
        damaged = bytearray(whole)
        for _ in range(3):
            damaged[numbers.randrange(len(whole))] = numbers.randrange(256)
        try:
            assert pictures.decode(bytes(damaged)).mode == "RGB"
        except ImageError as error:
            assert str(error).startswith("an image")


def test_what_a_client_names_is_neither_read_nor_fetched(tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    assert sources.read({"type": "image", "path": "a.png"}, tmp_path).data == PNG
    for name in (str(tmp_path / "a.png"), f"file://{tmp_path}/a.png", "https://images.invalid/a.png"):
        for part in ({"image_url": {"url": name}}, {"path": name}, {"source": {"type": "url", "url": name}}):
            with pytest.raises(ImageError, match="No URL is fetched, and no file is read"):
                sources.read(part)
    anthropic = {"type": "image", "source": {"type": "base64", "data": base64.b64encode(PNG).decode()}}
    for part in (anthropic, image_part(PNG), {"type": "input_image", "image_url": as_url(PNG)}):
        assert sources.read(part).data == PNG


def test_a_tools_result_has_images_only_if_it_holds_their_pixels():
    image = pictures.decode(PNG)
    part = image_part(pictures.encode(image))
    assert parts.content_with_images(image) == parts.content_with_images(np.asarray(image)) == [part]
    assert parts.content_with_images(("zoomed", PNG)) == [text_part("zoomed"), image_part(PNG)]
    assert parts.content_with_images({"image": image, "n": 1}) == [part, text_part('{"n": 1}')]
    for result in ("a.png", b"bytes", [{"type": "image", "url": "https://images.invalid/a.png"}], np.zeros((2, 2)), {}):
        assert parts.content_with_images(result) is None


def test_the_cache_forgets_what_was_used_longest_ago():
    cache = FileCache(10)
    for name in "abac":
        cache.add(name, b"1234")
    assert [bool(cache.get(name)) for name in "abc"] == [True, False, True]
