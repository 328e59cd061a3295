"""The image that `make test-image` has built: Compose's services run in it, on the host's loopback."""

import os
import shutil
import subprocess
import uuid
from contextlib import ExitStack

import pytest

from support.containers import Containers, resolved, write_wheel

pytestmark = [pytest.mark.image, pytest.mark.timeout(900)]

IMAGE = "tercet-test"
OWNER = os.getuid() or 4321  # the image has no such user
REWARD = """
    import extra_package
    def score(completions, **_):
        return [extra_package.length(text) for text in completions]
"""


class Engine(ExitStack):
    """Runs commands in the image, each in a container of its own. They are removed on exit."""

    def spawn(self, command, mounts, environment=(), user="0:0", **options):
        name = f"{IMAGE}-{uuid.uuid4().hex[:8]}"
        flags = [f"--user={user}", *(f"--volume={source}:{target}" for target, source in mounts.items())]
        flags += [f"--env={key}={value}" for key, value in dict(environment).items()]
        if os.environ["TERCET_TEST_ENGINE"] == "docker":
            self.callback(subprocess.run, ["docker", "rm", "--force", name], capture_output=True)
            run = ["docker", "run", f"--name={name}", "--init", "--network=host", "--entrypoint=", *flags, IMAGE]
        else:
            subprocess.run(
                ["buildah", "from", "--pull-never", f"--name={name}", IMAGE], check=True, capture_output=True
            )
            self.callback(subprocess.run, ["buildah", "rm", name], capture_output=True)
            run = ["buildah", "run", "--isolation=chroot", "--no-hosts", *flags, name, "--"]
        return subprocess.Popen([*run, *command], stdin=subprocess.DEVNULL, **options)

    def run(self, *command, mounts=None):
        """Run a command through the entry point, and return its output."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = self.spawn(["tercet-entrypoint", *command], mounts or {}, **pipes)
        output, _ = process.communicate()
        assert process.returncode == 0, output
        return output


class ImageContainers(Containers):
    """The services with their own users, mounts and paths. Redis too is the image's, so that nothing is pulled."""

    def __init__(self, services, volumes, engine):
        super().__init__(services, volumes)
        self.engine = engine

    def volume(self, name):
        folder = self.volumes / name
        folder.mkdir(exist_ok=True)
        folder.chmod(0o1777)
        return folder

    def spawn(self, name, command, **options):
        service = self.services[name]
        mounts = {
            mount["target"]: self.volume(mount["source"]) if mount["type"] == "volume" else mount["source"]
            for mount in service["volumes"]
        }
        environment = {key: self.on_loopback(value) for key, value in service["environment"].items()}
        command = [self.on_loopback(part) for part in command]
        return self.engine.spawn(command, mounts, environment, service["user"], **options)

    def command(self, name):
        service = self.services[name]
        return ["tercet-entrypoint", *service["command"]] if "build" in service else service["command"]


@pytest.fixture
def engine():
    with Engine() as engine:
        yield engine


@pytest.fixture
def project(project, model_folder):
    """A project that holds its model and needs a package, and that belongs to OWNER."""
    shutil.copytree(model_folder, project.folder / "model")
    project.set(model={"path": "model", "dtype": "float32"})
    project.write("rewards.py", REWARD)
    project.write("requirements.txt", write_wheel(project.folder))
    for path in (project.folder, *project.folder.rglob("*")):
        os.chown(path, OWNER, -1)
    return project


@pytest.fixture
def containers(project, engine, tmp_path):
    services = resolved(PROJECT=str(project.folder), HF_HUB_OFFLINE="1")
    with ImageContainers(services, tmp_path / "volumes", engine) as containers:
        yield containers


def test_it_has_the_cpu_build_of_torch_and_a_sandbox_and_is_not_root(engine):
    assert engine.run("python", "-c", "import torch; print(torch.version.cuda)") == "None\n"
    assert engine.run("bwrap", "--version").startswith("bubblewrap")
    assert engine.run("id", "-u") == "1000\n"


def test_up_trains_as_the_projects_owner_beside_another_users_cache(project, engine, containers):
    engine.run("mkdir", "-p", "/cache/huggingface", "/cache/packages", mounts={"/cache": containers.volume("cache")})
    containers.up()
    assert containers.wait() == 0, containers.shown()
    print(containers.shown())
    assert "step 2/2" in containers.shown() and containers.shown().endswith(f"{project.run_dir}/final\n")
    assert {path.stat().st_uid for path in project.run_dir.rglob("*")} == {OWNER}
    assert {path.stat().st_mode & 0o777 for path in project.run_dir.glob("final/*")} == {0o644}


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("rewards.py", "def score(**_):\n    raise KeyError('no such column')\n", "no such column"),
        ("model/config.json", None, "model.path"),
        ("requirements.txt", "./missing-1-py3-none-any.whl\n", "requirements.txt cannot be installed"),
    ],
    ids=["reward", "model", "requirements"],
)
def test_a_failure_stops_everything_and_its_cause_comes_last(project, containers, file, text, cause):
    if text:
        project.write(file, text)
    else:
        (project.folder / file).unlink()
    containers.up()
    assert containers.wait() == 2
    print(containers.shown())
    assert cause in containers.shown().partition("error: ")[2] and containers.lines[-1][0] == "progress"


def test_it_trains_outside_compose(project, engine):
    output = engine.run("tercet", "run", "config.yaml", mounts={"/project": project.folder})
    assert "The trained model is in /project/run/final" in output
    assert (project.run_dir / "final/model.safetensors").stat().st_uid == OWNER
