"""`tercet eval`: the held-out tasks alone, through the same services, in a folder that is then thrown away."""

import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tercet import run_folder
from tercet.config import Config, load_config
from tercet.errors import TercetError
from tercet.tools.export import export_in_a_process
from tercet.tools.saved_runs import run_config


def evaluate(
    target: Path, overrides: Sequence[str], step: int | None, run: Callable[[Config], object]
) -> dict[str, Any]:
    """Score a step of a run's folder, or the model of a config file, and return the metrics.

    `run` takes the evaluation's config to its end, by way of `launch`.
    """
    is_run = target.is_dir()
    if step is not None and not is_run:
        raise TercetError("--step needs a run's folder. A config is evaluated with its `model.path`.")
    overrides = [*overrides, "mode=eval", "buffer={}"]
    config = run_config(target, overrides) if is_run else load_config(target, overrides)
    # Beside the run, because weights may not fit in the system's temporary folder.
    with tempfile.TemporaryDirectory(prefix=".eval-", dir=config.run_dir if is_run else None) as name:
        scratch = Path(name)
        if is_run:
            step = export_in_a_process(run_config(target), scratch / run_folder.EVALUATED, step)
        run(config.model_copy(update={"run_dir": scratch}))
        metrics: dict[str, Any] = json.loads((scratch / run_folder.METRICS).read_text())
    return metrics | {"step": step}
