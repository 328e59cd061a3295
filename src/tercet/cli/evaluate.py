"""`tercet eval`: the held-out tasks alone, through the same services, in a folder that is then thrown away."""

import json
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path

from tercet import run_folder
from tercet.cli.export import export_in_a_process, run_config
from tercet.cli.progress import printable
from tercet.cli.run import run_project
from tercet.config import load_config
from tercet.errors import TercetError


def evaluate(target: Path, overrides: Sequence[str], step: int | None, *, as_json: bool) -> None:
    overrides = [*overrides, "mode=eval", "buffer={}"]
    if not target.is_dir() and step is not None:
        raise TercetError("--step needs a run's folder. A config is evaluated with its `model.path`.")
    config = run_config(target, overrides) if target.is_dir() else load_config(target, overrides)
    # Beside the run, because weights may not fit in the system's temporary folder.
    with tempfile.TemporaryDirectory(prefix=".eval-", dir=config.run_dir if target.is_dir() else None) as scratch:
        if target.is_dir():
            options = [] if step is None else ["--step", str(step)]
            step = export_in_a_process(target, Path(scratch) / run_folder.EVALUATED, *options)
        with redirect_stdout(sys.stderr):
            run_project(config.model_copy(update={"run_dir": Path(scratch)}))
        figures = json.loads((Path(scratch) / run_folder.METRICS).read_text()) | {"step": step}
    print(json.dumps(figures) if as_json else printable("\n".join(_lines(figures))))
    if "eval/reward" not in figures:
        raise TercetError("No held-out sample was scored.")


def _lines(figures: dict[str, float]) -> Iterator[str]:
    scores = [found for key in figures if (found := re.fullmatch(r"eval/(?:([^/]+)/)?(mean|pass)@(\d+)", key))]
    for found in sorted(scores, key=lambda each: (each[1] or "", each[2], int(each[3]))):
        error = f" ± {figures[f'{found[0]}_se']:.3f}" if f"{found[0]}_se" in figures else ""
        yield f"{found[1] or 'all':<20} {f'{found[2]}@{found[3]}':<10} {figures[found[0]]:.3f}{error}"
    counts = (f"{figures[f'eval/{name}']:g} {name}" for name in ("samples", "unscored", "dropped"))
    yield ("" if figures["step"] is None else f"Step {figures['step']}: ") + ", ".join(counts) + "."
