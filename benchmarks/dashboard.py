"""How long the dashboard's calls take on a run of 100,000 experiences, against one of 1,000."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from load import sample_group
from tercet.config import load_config, save_config
from tercet.records import wire
from tercet.tools.dashboard.queries import Filters
from tercet.tools.dashboard.runs import Run
from tercet.v1.buffer_pb2 import RecordStepRequest
from tercet_buffer.client_tables import ClientTables
from tercet_buffer.db.store import Store
from tercet_buffer.run.ledger import Ledger
from tercet_buffer.run.plans import admission_for
from tiny_project import write_project

PER_STEP, TOKENS = 25, 400


def record_run(folder: Path, experiences: int) -> Path:
    """Through the buffer's own code, with groups and figures that are made up."""
    steps, run_dir = experiences // (8 * PER_STEP), folder / str(experiences)
    overrides = [f"run_dir={run_dir}", "mode=train", "eval=null", f"tasks.per_step={PER_STEP}"]
    run_dir.mkdir()
    save_config(config := load_config(folder / "config.yaml", overrides))
    (store := Store(config)).take_over()
    tables, ledger = ClientTables(config, store, admission := admission_for(config)), Ledger(config, store, admission)
    epoch, numbers = ledger.attach_trainer().epoch, itertools.count()
    ledger.record_step(RecordStepRequest(epoch=epoch, version_folder="versions/0"))
    for step in range(1, steps + 1):
        groups = [sample_group(str(next(numbers)), TOKENS) for _ in range(PER_STEP)]
        for group in groups:
            group.task_id = int(group.id) % 100
        tables.write([[wire.encode_group(group) for group in groups]])
        ledger.maintain()
        figures = {"time/step": 1, "time/train": 1, "time/end": step}
        ledger.record_step(RecordStepRequest(epoch=epoch, step=step, metrics=figures))
    store.close()
    return run_dir


def milliseconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - started)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        write_project(folder := Path(name))
        for size in (1000, 100_000):
            run = Run(record_run(folder, size))
            print(f"{size:,} experiences: indexed in {milliseconds(run.rollouts.catch_up):,.0f} ms")
            assert run.rollouts.search(Filters())["total"] == size
            calls: dict[str, Callable[[], object]] = {
                "summary": run.summary,
                "curves": run.curves,
                "a filter": partial(run.rollouts.search, Filters(min_reward=0.5, page=5)),
                "one task": partial(run.rollouts.search, Filters(task="7")),
                "a group": partial(run.rollouts.group, 1),
            }
            medians = {what: statistics.median(milliseconds(call) for _ in range(5)) for what, call in calls.items()}
            print("  " + ", ".join(f"{what} {median:.0f} ms" for what, median in medians.items()))


if __name__ == "__main__":
    main()
