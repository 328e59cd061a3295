"""From `tercet run` to the first trained step, with a thousand tasks and with a million, in each format."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from tiny_project import write_project


def write_tasks(path: Path, count: int) -> None:
    rows = [{"question": f"what is {n} + {n % 97}?", "answer": str(n + n % 97)} for n in range(count)]
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        (pa.csv.write_csv if path.suffix == ".csv" else pa.parquet.write_table)(pa.Table.from_pylist(rows), path)


def seconds_for_a_step(config: Path, tasks: Path) -> float:
    with tempfile.TemporaryDirectory() as run_dir:
        overrides = [f"run_dir={run_dir}", f"tasks.path={tasks}", "tasks.prompt=question", "steps=1", "eval=null"]
        started = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "tercet", "run", str(config), *overrides], check=True, capture_output=True
        )
        return time.perf_counter() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_project(Path(folder))
        for suffix in (".jsonl", ".csv", ".parquet"):
            seconds = []
            for count in (1000, 1_000_000):
                write_tasks(tasks := Path(folder) / f"many{suffix}", count)
                seconds.append(seconds_for_a_step(Path(folder) / "config.yaml", tasks))
            print(
                f"{suffix}: {seconds[0]:.1f} s and {seconds[1]:.1f} s; ratio {seconds[1] / seconds[0]:.2f}", flush=True
            )


if __name__ == "__main__":
    main()
