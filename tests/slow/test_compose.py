"""docker-compose.yml, checked by Compose itself and then run as plain processes: no Docker engine is needed."""

import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import redis

import tercet
from support import vllm
from support.projects import ROOT, free_address, wait_for
from tercet.launch import machine

pytestmark = pytest.mark.slow

REWARD = """
    import pathlib, time
    import extra_package
    def score(completions, **_):
        while not pathlib.Path("go").exists():
            time.sleep(0.1)
        return [extra_package.length(text) for text in completions]
"""


def resolved(*names, flags=(), part="services", **variables):
    """The services, or another part of the file, that `docker compose up NAMES` would start."""
    command = ["docker-compose", "--file", ROOT / "docker-compose.yml", *flags, "config", "--format", "json", *names]
    done = subprocess.run(command, env={"PATH": os.environ["PATH"]} | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.replace("$$", "$"))[part]


class Containers:
    """Each service's own command, environment and health check, with container addresses and paths made local."""

    def __init__(self, services, cache):
        self.services, self.cache = services, cache
        self.ports = dict(zip(("6379", "50051", "50052", "50053", "8000"), machine.free_ports(), strict=False))
        self.processes = []

    def local(self, text):
        text = re.sub(r"\b(serve-)?(redis|buffer)(?=:\d)|0\.0\.0\.0", "127.0.0.1", text)
        text = re.sub(rf"\b({'|'.join(self.ports)})\b", lambda port: str(self.ports[port[0]]), text)
        text = re.sub("^/weights", str(self.cache / "weights"), text)
        return re.sub("^/cache|/data(?=/token)|^/secrets", str(self.cache), text)

    def spawn(self, name, command):
        service = self.services[name]
        mounts = {volume["target"]: volume["source"] for volume in service.get("volumes", ())}
        environment = {key: self.local(value) for key, value in service.get("environment", {}).items()}
        environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        options = {"cwd": mounts.get(service.get("working_dir"), self.cache), "env": environment}
        return subprocess.Popen([self.local(part) for part in command], **options)

    def healthy(self, name):
        return self.spawn(name, self.services[name]["healthcheck"]["test"][1:]).wait() == 0

    def up(self):
        (first,) = (name for name in self.services if name.endswith("redis"))
        self.processes = [self.spawn(first, self.services[first]["command"])]
        wait_for(lambda: self.healthy(first), "Redis")
        for name, service in self.services.items():
            for _ in range(service.get("deploy", {}).get("replicas", 1) if name != first else 0):
                self.processes.append(self.spawn(name, [str(ROOT / "docker/entrypoint.sh"), *service["command"]]))

    def exit_codes(self):
        return [process.wait(timeout=120) for process in self.processes]


def write_wheel(folder):
    with zipfile.ZipFile(folder / "extra_package-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("extra_package.py", "length = len")
        wheel.writestr("extra_package-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: extra_package\nVersion: 1\n")
        wheel.writestr("extra_package-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("extra_package-1.dist-info/RECORD", "")
    return f"./{Path(wheel.filename).name}\n"


def test_by_default_the_file_trains_the_demo_privately_and_not_as_root():
    services = resolved(HF_TOKEN="secret")
    assert set(services) == {"redis", "buffer", "trainer", "explorer", "worker"}
    for service in services.values():
        assert service["restart"].startswith("on-failure") and service["user"] in ("redis", "1000:1000")
        assert "ports" not in service
    assert services["trainer"]["environment"]["HF_TOKEN"] == "secret"
    assert services["trainer"]["volumes"][0]["source"] == str(ROOT / "examples/addition")
    for line in (ROOT / "Dockerfile").read_text().splitlines():
        if line.startswith("COPY "):
            assert all((ROOT / source).exists() for source in line.split()[1:-1])


@pytest.mark.parametrize("names", [("trainer", "explorer"), ("serve-trainer", "serve")])
def test_the_trainer_and_the_explorer_share_a_volume_in_memory(names):
    services = resolved(*names)
    for name in names:
        mounts = {volume["target"]: volume["source"] for volume in services[name]["volumes"]}
        assert mounts[services[name]["environment"]["TERCET_SHARED_MEMORY"]] == "weights"
    options = resolved(*names, part="volumes", WEIGHTS_MEMORY="8g")["weights"]["driver_opts"]
    assert options["type"] == "tmpfs" and options["o"] == "mode=1777,size=8g"


def test_a_users_project_trains_then_everything_exits_and_a_second_up_does_nothing(project, tmp_path):
    project.write("rewards.py", REWARD)
    project.write("requirements.txt", write_wheel(project.folder))
    (tmp_path / "cache").mkdir()
    containers = Containers(resolved(PROJECT=str(project.folder)), tmp_path / "cache")
    try:
        assert not containers.healthy("buffer") and not containers.healthy("worker")
        containers.up()
        for name in containers.services:
            wait_for(lambda name=name: containers.healthy(name), f"{name} to be healthy")
        wait_for(lambda: list(tmp_path.glob("cache/weights/*/0.stamp")), "version 0 to be in the volume")
        project.write("go", "")
        assert containers.exit_codes() == [0] * 6 and not list(tmp_path.glob("cache/weights/*"))
        lines, weights = project.metrics(), project.run_dir / "final/model.safetensors"
        written = weights.stat().st_mtime_ns
        assert len(lines) == 2 and len(project.dump()) == 16

        containers.up()
        assert containers.exit_codes() == [0] * 6
        assert project.metrics() == lines and weights.stat().st_mtime_ns == written
    finally:
        for process in containers.processes:
            process.kill()


def test_the_gpu_override_gives_the_explorer_a_private_vllm_that_sees_its_files(project):
    services = resolved(flags=["--file", ROOT / "docker-compose.gpu.yml"], VLLM_GPU="1")
    server, explorer = services["vllm"], services["explorer"]
    assert [name for name, service in services.items() if "vllm" in service["networks"]] == ["explorer", "vllm"]
    assert "ports" not in server and server["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] == ["1"]
    assert project.config(*explorer["command"][3:-2]).rollout.vllm.urls == ["http://vllm:8000"]
    mounts = [
        {(mount["source"], mount["target"]) for mount in service["volumes"][:3]} for service in (server, explorer)
    ]
    assert mounts[0] == mounts[1]
    parse = (
        "import sys; from vllm.entrypoints.launchers.cli_args import make_arg_parser; "
        "from vllm.utils.argparse_utils import FlexibleArgumentParser; "
        "make_arg_parser(FlexibleArgumentParser()).parse_args(sys.argv[1:])"
    )
    subprocess.run([vllm.PYTHON, "-c", parse, *server["command"]], check=True)


def test_the_postgres_profile_and_scaled_explorers_train(project, tmp_path, new_database):
    services = resolved(flags=["--profile=postgres"], POSTGRES="1", PROJECT=str(project.folder))
    assert services.pop("postgres")["network_mode"] == "none" and "container_name" not in services["explorer"]
    command = services["buffer"]["command"]
    assert project.config(command[3]).buffer.url.endswith("host=/run/postgresql")
    command[3] = f"buffer.url={new_database()}"
    second = [part.replace("0.0.0.0:50053", free_address()) for part in services["explorer"]["command"]]
    services["second explorer"] = services["explorer"] | {"command": second}
    containers = Containers(services, tmp_path)
    try:
        containers.up()
        assert containers.exit_codes() == [0] * 7
        assert len(project.dump()) == 16 and not (project.run_dir / "ledger.db").exists()
    finally:
        for process in containers.processes:
            process.kill()


def test_the_serve_profile_publishes_only_http_and_learns_from_feedback(project, tmp_path):
    services = resolved("serve", SERVE_PROJECT=str(project.folder))
    assert set(services) == {"serve", "serve-redis", "serve-buffer", "serve-trainer"}
    published = [(name, port["host_ip"]) for name, service in services.items() for port in service.get("ports", ())]
    assert published == [("serve", "127.0.0.1")]
    containers = Containers(services, tmp_path)
    try:
        containers.up()
        for name in services:
            wait_for(lambda name=name: containers.healthy(name), f"{name} to be healthy")
        with pytest.raises(redis.AuthenticationError):
            redis.Redis("127.0.0.1", containers.ports["6379"]).ping()
        client = tercet.Client(f"http://127.0.0.1:{containers.ports['8000']}", token=(tmp_path / "token").read_text())
        client.feedback(1, client.chat.completions.create(model="any", messages=[{"role": "user", "content": "hi"}]).id)
        client.wait_for_version(client.commit()["explore_step_num"], timeout_s=60)
        assert [row["reward"] for row in project.dump()] == [1]
    finally:
        for process in containers.processes:
            process.kill()
