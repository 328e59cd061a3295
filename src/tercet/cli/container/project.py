"""Make a container ready for the project in its working folder: caches that it can write, and its packages."""

import fcntl
import hashlib
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from tercet import scratch
from tercet.errors import TercetError

PACKAGES = "TERCET_PACKAGES"

_CACHES = ("HF_HOME", PACKAGES, scratch.VARIABLE)
_REQUIREMENTS = Path("requirements.txt")
_SHOWN_PIP_LINES = 15


def _say(message: str) -> None:
    print(message, file=sys.stderr)


def prepare(before_installing: Callable[[str], None] = _say) -> None:
    """Set this process's environment up for the project, and install its `requirements.txt` if that is new."""
    if not os.access(".", os.W_OK):
        raise TercetError(
            f"User {os.getuid()} cannot write to the project folder. Mount it for writing, "
            "and leave HOST_UID and HOST_GID unset to run as its owner."
        )
    for variable in _CACHES:
        if folder := os.environ.get(variable):
            os.environ[variable] = str(_usable_cache(Path(folder)))
    if _REQUIREMENTS.is_file():
        _use_packages(_installed_requirements(before_installing))


def _usable_cache(folder: Path) -> Path:
    """The folder itself or, if an earlier run made it as another user, one beside it for this user."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TercetError(f"The cache {folder} cannot be made: {error.strerror}.") from None
    # A cache that was mounted read-only is meant to be read. Root, who can write anywhere, would spoil another's.
    is_mounted = folder.is_mount() or not os.access(folder.parent, os.W_OK)
    if is_mounted or folder.stat().st_uid == os.getuid():
        return folder
    return folder.with_name(f"{folder.name}-{os.getuid()}")


def _installed_requirements(before_installing: Callable[[str], None]) -> Path:
    """Install the requirements, once for all containers and for every later start. Returns their prefix."""
    digest = hashlib.sha256(_REQUIREMENTS.read_bytes() + f"Python {platform.python_version()}\n".encode())
    prefix = Path(os.environ.get(PACKAGES) or tempfile.gettempdir()) / digest.hexdigest()[:16]
    prefix.mkdir(parents=True, exist_ok=True)
    with (prefix / "lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "installed").exists():
            before_installing(f"Installing {_REQUIREMENTS}.")
            _install(prefix)
            (prefix / "installed").touch()
    return prefix


def _install(prefix: Path) -> None:
    command = [sys.executable, "-P", "-m", "pip", "install", "--quiet", "--no-cache-dir", "--no-warn-script-location"]
    command += ["--disable-pip-version-check", "--prefix", str(prefix), "--requirement", str(_REQUIREMENTS)]
    pip = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if pip.returncode:
        last_lines = "\n".join(pip.stdout.strip().splitlines()[-_SHOWN_PIP_LINES:])
        raise TercetError(f"{_REQUIREMENTS} cannot be installed. pip ends:\n{last_lines}")


def _use_packages(prefix: Path) -> None:
    folders = [str(folder) for folder in prefix.glob("lib/python*/site-packages")]
    if earlier := os.environ.get("PYTHONPATH"):
        folders.append(earlier)
    os.environ["PYTHONPATH"] = os.pathsep.join(folders)
