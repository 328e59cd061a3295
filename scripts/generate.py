"""Write the generated files: gRPC stubs and the config reference. With --check, fail if any is stale."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pydantic.fields import FieldInfo

from tercet.config.base import Section, section_of
from tercet.config.schema import Config

ROOT = Path(__file__).resolve().parent.parent
ONLY_IN_SETS = ("name", "weight", "demonstrations")
REFERENCE_START = "<!-- The rest of this page is written by `make generate`. -->\n"


def stubs(package: Path) -> Iterator[tuple[Path, str]]:
    protos = sorted(str(path) for path in (package / "proto").rglob("*.proto"))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as out:
        outputs = [f"--{kind}_out={out}" for kind in ("python", "grpc_python", "mypy", "mypy_grpc")]
        command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{package / 'proto'}", *outputs, *protos]
        subprocess.run(command, check=True, env=os.environ | {"PATH": path})
        for file in sorted(Path(out).rglob("*.py*")):
            yield package / "src" / file.relative_to(out), file.read_text()


def default_of(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    return "" if value is None else f"`{value if isinstance(value, str) else json.dumps(value)}`"


def tables(section: type[Section], prefix: str = "") -> Iterator[str]:
    yield f"\n## {f'`{prefix[:-1]}`' if prefix else 'Top level'}\n\n{section.__doc__}\n"
    yield "\n| Key | Default | Meaning |\n|---|---|---|\n"
    for name, field in section.model_fields.items():
        if not section_of(field) and not (prefix in ("tasks.", "eval.") and name in ONLY_IN_SETS):
            yield f"| `{prefix}{name}` | {default_of(field)} | {field.description} |\n"
    for name, field in section.model_fields.items():
        if inner := section_of(field):
            yield from tables(inner, f"{prefix}{name}.")


def reference() -> tuple[Path, str]:
    page = ROOT / "docs" / "config.md"
    introduction = page.read_text().partition(REFERENCE_START)[0]
    return page, introduction + REFERENCE_START + "".join(tables(Config))


def main() -> None:
    wanted = [*stubs(ROOT), *stubs(ROOT / "examples" / "pagepush"), reference()]
    stale = {path: text for path, text in wanted if not path.exists() or path.read_text() != text}
    if stale and "--check" in sys.argv:
        sys.exit(f"Stale, run `make generate`: {', '.join(str(path.relative_to(ROOT)) for path in stale)}")
    for path, text in stale.items():
        path.write_text(text)


if __name__ == "__main__":
    main()
