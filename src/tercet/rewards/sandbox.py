"""Run a Python program that nobody has read, within limits and apart from the machine."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

MAX_PROCESSES = 32
_TMP_BYTES = 64 << 20
_WALL_FACTOR = 5  # a program that sleeps, or shares a busy machine, gets this many times its CPU limit
_POLL_S = 0.1
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
_ENVIRONMENT = {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}

# The program sets its own hard limits, which it cannot raise again, and then runs the file.
_STARTER = """
import resource, runpy, sys
cpu, memory, output = map(int, sys.argv[2:])
for kind, limit in ((resource.RLIMIT_CPU, cpu), (resource.RLIMIT_DATA, memory), (resource.RLIMIT_FSIZE, output)):
    resource.setrlimit(kind, (limit, limit))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
del sys.argv[2:]
runpy.run_path(sys.argv.pop(), run_name="__main__")
"""


@dataclass(frozen=True)
class Limits:
    cpu_s: int
    memory_bytes: int
    output_bytes: int  # for what it prints, and for each file


class Sandbox:
    """Runs programs in bubblewrap: with no network, and with nothing of the machine's but Python and its libraries."""

    def __init__(self, limits: Limits, *, is_isolated: bool) -> None:
        """Without `is_isolated`, only the limits hold. Raises ValueError if programs cannot be run so."""
        self._limits, self._is_isolated = limits, is_isolated
        advice = "Or accept the risk of running the model's code as yourself, with `sandbox: false`"
        if is_isolated and not shutil.which("bwrap"):
            raise ValueError(f"bubblewrap (bwrap) is not installed. Install it. {advice}")
        with tempfile.TemporaryFile() as errors:
            if self.run("", errors=errors.fileno()) is None:
                errors.seek(0)
                cause = errors.read(500).decode(errors="replace").strip()
                raise ValueError(f"not even an empty program runs ({cause}). Allow user namespaces. {advice}")

    def run(self, program: str, given: str = "", errors: int = subprocess.DEVNULL) -> str | None:
        """What a program prints for an input. None if it fails, or passes a limit."""
        limits = self._limits
        with (
            tempfile.TemporaryDirectory() as folder,
            tempfile.TemporaryFile() as stdin,
            tempfile.TemporaryFile() as stdout,
        ):
            file = Path(folder) / "program.py"
            file.write_bytes(program.encode(errors="replace"))
            stdin.write(given.encode(errors="replace"))
            stdin.seek(0)
            numbers = [str(number) for number in (limits.cpu_s, limits.memory_bytes, limits.output_bytes)]
            command = [*self._isolation(file), sys.executable, "-s", "-c", _STARTER, str(file), *numbers]
            process = subprocess.Popen(
                command, stdin=stdin, stdout=stdout, stderr=errors, cwd=folder, env=_ENVIRONMENT, process_group=0
            )
            try:
                has_passed = self._stays_within_limits(process) and process.returncode == 0
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            stdout.seek(0)
            return stdout.read(limits.output_bytes).decode(errors="replace") if has_passed else None

    def _isolation(self, file: Path) -> list[str]:
        if not self._is_isolated:
            return []
        command = [str(shutil.which("bwrap")), "--unshare-all", "--die-with-parent", "--new-session"]
        command += ["--cap-drop", "ALL", "--proc", "/proc", "--dev", "/dev", "--remount-ro", "/dev"]
        command += ["--size", str(_TMP_BYTES), "--tmpfs", "/tmp"]
        for path in (*_SYSTEM, sys.base_prefix, sys.prefix, str(file)):
            command += ["--ro-bind-try", path, path]
        return [*command, "--remount-ro", "/", "--chdir", "/tmp"]

    def _stays_within_limits(self, process: subprocess.Popen[bytes]) -> bool:
        """Wait for a program to end. The kernel limits each of its processes, and this limits their sum."""
        deadline = time.monotonic() + _WALL_FACTOR * self._limits.cpu_s
        while time.monotonic() < deadline:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_S)
                return True
            family = psutil.Process(process.pid).children(recursive=True)
            memory = 0
            for member in family:
                with contextlib.suppress(psutil.Error):  # it has ended
                    memory += member.memory_info().rss
            if len(family) > MAX_PROCESSES or memory > self._limits.memory_bytes:
                return False
        return False
