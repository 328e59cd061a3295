"""Import the functions that a config names."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import xxhash

from tercet.errors import TercetError, did_you_mean, similar_file

# A stray sys.exit() in the user's code is a failure of that code, not a request to stop.
USER_ERRORS = (Exception, SystemExit)

_PACKAGE = str(Path(__file__).parent)
_MAX_FAILURE_CHARS = 4000


def load_function(reference: str, key: str) -> Callable[..., Any]:
    """`reference` is `file.py:function` or `package.module:function`; `key` is its place in the config."""
    where, _, name = reference.rpartition(":")
    if not where or not name:
        raise TercetError(f"{key} should be file.py:function or package.module:function, not '{reference}'.")
    if where.endswith(".py") and not Path(where).is_file():
        raise TercetError(f"{key}: the file {where} does not exist.{similar_file(Path(where))}")
    try:
        module = _import_file(Path(where)) if where.endswith(".py") else importlib.import_module(where)
    except USER_ERRORS as error:
        raise TercetError(f"{key}: {where} cannot be imported:\n{describe_failure(error)}") from None
    function: object = getattr(module, name, None)
    if not callable(function):
        defined = [candidate for candidate, value in vars(module).items() if callable(value)]
        raise TercetError(f"{key}: {where} has no function '{name}'.{did_you_mean(name, defined)}")
    return function


def _import_file(path: Path) -> ModuleType:
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))  # as when it is run as a script, so that its siblings import
    # Its own name lets a sibling import the same module; that name may be taken, as with math.py.
    name = path.stem
    taken = name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(path)
    if taken or name in sys.stdlib_module_names:
        name = f"{name}_{xxhash.xxh32_hexdigest(bytes(path))}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def describe_failure(error: BaseException) -> str:
    """The user's own frames and error, without ours."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((_PACKAGE, "<frozen")) and frame.name != "import_module"
    ]
    text = "".join(traceback.format_list(frames[-5:]) + traceback.format_exception_only(error)).rstrip()
    return text[:_MAX_FAILURE_CHARS].encode(errors="backslashreplace").decode().replace("\0", "\\0")
