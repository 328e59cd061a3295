"""Write the generated files: gRPC stubs and the config reference. With --check, fail if any is stale."""

import inspect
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
    """Compile a package's protos. Yields the path and the text of each stub."""
    protos = sorted(str(path) for path in (package / "proto").rglob("*.proto"))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as out:
        outputs = [f"--{kind}_out={out}" for kind in ("python", "grpc_python", "mypy", "mypy_grpc")]
        command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{package / 'proto'}", *outputs, *protos]
        subprocess.run(command, check=True, env=os.environ | {"PATH": path})
        for file in sorted(Path(out).rglob("*.py*")):
            yield package / "src" / file.relative_to(out), file.read_text()


def default_of(field: FieldInfo) -> str:
    """A key's default, as its cell in the table."""
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value)
    return f"`{text}`"


def tables(section: type[Section], prefix: str = "") -> Iterator[str]:
    """The Markdown for a section's keys, and then for each section inside it. `prefix` is such as "model."."""
    title = f"`{prefix.removesuffix('.')}`" if prefix else "Top level"
    yield f"\n## {title}\n\n{inspect.getdoc(section)}\n"
    yield "\n| Key | Default | Meaning |\n|---|---|---|\n"
    for name, field in section.model_fields.items():
        is_hidden = prefix in ("tasks.", "eval.") and name in ONLY_IN_SETS
        if not section_of(field) and not is_hidden:
            yield f"| `{prefix}{name}` | {default_of(field)} | {field.description} |\n"
    for name, field in section.model_fields.items():
        if inner := section_of(field):
            yield from tables(inner, f"{prefix}{name}.")


def reference() -> tuple[Path, str]:
    """The path and the text of the config reference. Its introduction is not generated, and stays."""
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
