"""What scripts/record_release.py stored for each release, in the folders beside this file."""

import json
import tarfile
from contextlib import closing, contextmanager
from pathlib import Path

import yaml

from support.projects import Project

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.yaml"))
assert RELEASES, "no release is recorded"


def read_surface(release):
    return yaml.safe_load((release / "surface.yaml").read_text())


@contextmanager
def unpacked(release, name, folder):
    """Yield a stored project, unpacked in `folder`, and what the release itself read from it."""
    recorded = json.loads((release / f"{name}.json").read_text())
    with closing(Project(folder, folder / "model")) as project:
        with tarfile.open(release / f"{name}.tar.xz") as archive:
            archive.extractall(folder, filter="data")
        # The saved config has absolute paths. With these changed, it is as if the run had been here all along.
        saved_config = project.run_dir / "config.resolved.yaml"
        saved_config.write_text(saved_config.read_text().replace(recorded["folder"], str(folder)))
        yield project, recorded


def lost_or_changed(recorded, now, where=""):
    """List what `now` lacks of the JSON value `recorded`, or has changed. Added keys are fine, at any depth."""
    if isinstance(recorded, dict) and isinstance(now, dict):
        problems = []
        for key, value in recorded.items():
            if key in now:
                problems += lost_or_changed(value, now[key], f"{where}.{key}")
            else:
                problems.append(f"{where}.{key} is gone")
        return problems
    if isinstance(recorded, list) and isinstance(now, list):
        if len(recorded) != len(now):
            return [f"{where} had {len(recorded)} items and has {len(now)}"]
        problems = []
        for index, value in enumerate(recorded):
            problems += lost_or_changed(value, now[index], f"{where}[{index}]")
        return problems
    return [] if recorded == now else [f"{where} was {recorded!r} and is {now!r}"]
