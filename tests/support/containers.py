"""`docker compose up` without Docker: Compose resolves the file, and each service's own command runs as a process."""

import json
import os
import re
import subprocess
import sys
import threading
import zipfile
from contextlib import suppress
from pathlib import Path

import psutil

from support.projects import ROOT, wait_for
from tercet.launch import machine

ENTRYPOINT = ROOT / "docker/entrypoint.sh"


def resolved(*names, flags=(), part="services", **variables):
    """The services, or another part of the file, that `docker compose up NAMES` would start."""
    command = ["docker-compose", "--file", ROOT / "docker-compose.yml", *flags, "config", "--format", "json", *names]
    done = subprocess.run(command, env={"PATH": os.environ["PATH"]} | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.replace("$$", "$"))[part]


def write_wheel(folder):
    """Write a package that no index has, and return its line for requirements.txt."""
    with zipfile.ZipFile(folder / "extra_package-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("extra_package.py", "length = len")
        wheel.writestr("extra_package-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: extra_package\nVersion: 1\n")
        wheel.writestr("extra_package-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("extra_package-1.dist-info/RECORD", "")
    return f"./{Path(wheel.filename).name}\n"


class Containers:
    """Each service's command, environment and health check, with container addresses and paths made local."""

    def __init__(self, services, volumes):
        self.services, self.volumes = services, volumes
        self.ports = dict(zip(("6379", "50051", "50052", "50053", "8000"), machine.free_ports(), strict=False))
        self.running = []  # the name and process of each container
        self.lines = []  # the name and text of each line of output, in the order in which they came
        self._readers = []
        volumes.mkdir(exist_ok=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for _, process in self.running:
            with suppress(psutil.Error):
                for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with suppress(psutil.Error):
                        member.kill()
            process.wait()

    def on_loopback(self, text):
        text = re.sub(r"\b(serve-)?(redis|buffer)(?=:\d)|0\.0\.0\.0", "127.0.0.1", text)
        return re.sub(rf"\b({'|'.join(self.ports)})\b", lambda port: str(self.ports[port[0]]), text)

    def local(self, text):
        text = re.sub("^/(?=cache|weights|notices|secrets)", f"{self.volumes}/", self.on_loopback(text))
        return text.replace("/data/token", f"{self.volumes}/secrets/token")

    def spawn(self, name, command, **options):
        service = self.services[name]
        (self.volumes / "secrets").mkdir(exist_ok=True)
        mounts = {volume["target"]: volume["source"] for volume in service.get("volumes", ())}
        environment = {key: self.local(value) for key, value in service.get("environment", {}).items()}
        environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        environment["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
        folder = mounts.get(service.get("working_dir"), self.volumes)
        return subprocess.Popen([self.local(part) for part in command], cwd=folder, env=environment, **options)

    def command(self, name):
        service = self.services[name]
        return [str(ENTRYPOINT), *service["command"]] if "build" in service else service["command"]

    def start(self, name):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = self.spawn(name, self.command(name), **options)
        self.running.append((name, process))

        def read():
            with process.stdout:
                for line in process.stdout:
                    self.lines.append((name, line))

        self._readers.append(threading.Thread(target=read, daemon=True))
        self._readers[-1].start()

    def healthy(self, name):
        return self.spawn(name, self.services[name]["healthcheck"]["test"][1:]).wait() == 0

    def up(self):
        self.running, self.lines = [], []
        (first,) = (name for name in self.services if name.endswith("redis"))
        self.start(first)
        wait_for(lambda: self.healthy(first), "Redis")
        for name, service in self.services.items():
            for _ in range(service.get("deploy", {}).get("replicas", 1) if name != first else 0):
                self.start(name)

    def wait(self):
        """Wait until all have exited, none of them so that Docker would restart it. Returns the code of `progress`."""
        codes = [(name, process.wait(timeout=200)) for name, process in self.running]
        for reader in self._readers:
            reader.join()
        restarted = [name for name, code in codes if code and self.services[name]["restart"] != "no"]
        assert not restarted, "".join(f"{name} | {line}" for name, line in self.lines)
        return dict(codes).get("progress")

    def shown(self):
        """What `docker compose up` has printed."""
        return "".join(line for name, line in self.lines if self.services[name].get("attach", True))
