"""Read text files however an editor saved them."""

import codecs
import gzip
import zlib
from pathlib import Path

from tercet.errors import TercetError, similar_file

_BLOCK_BYTES = 1 << 24
# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def read_text(path: Path, *, what: str, max_bytes: int) -> str:
    """The file's text with "\\n" line ends. `what` names the file in errors."""
    if not path.is_file():
        problem = "is not a file." if path.exists() else f"does not exist.{similar_file(path)}"
        raise TercetError(f"{what} {path} {problem}")
    if path.stat().st_size > max_bytes:
        raise TercetError(f"{what} {path} is larger than the limit of {max_bytes >> 20} MiB.")
    try:
        data = _unzipped(path, max_bytes) if path.suffix.lower() == ".gz" else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise TercetError(f"{what} {path} cannot be read: {cause}.") from None
    try:
        text = data.decode(_encoding_of(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise TercetError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise TercetError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _encoding_of(data: bytes) -> str:
    """The encoding that a byte-order mark names, or else UTF-8."""
    for marks, encoding in _MARKS:
        if data.startswith(marks):
            return encoding
    return "utf-8-sig"


def _unzipped(path: Path, max_bytes: int) -> bytes:
    data = bytearray()
    with gzip.open(path) as file:
        while block := file.read(_BLOCK_BYTES):
            data += block
            if len(data) > max_bytes:
                raise OSError(f"it unpacks to more than {max_bytes >> 20} MiB")
    return bytes(data)
