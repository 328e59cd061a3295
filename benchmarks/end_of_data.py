"""How soon a blocked reader learns that the last writer has released its table."""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from tercet import BufferReader, BufferWriter, EndOfDataError
from tercet.launch.machine import free_ports

ROUNDS, TARGET_S = 20, 1.0


def end_seen_at(address: str, table: str) -> float:
    with BufferReader(address, table, name=table) as reader, suppress(EndOfDataError):
        reader.read(timeout_s=30)
    return time.perf_counter()


def main() -> None:
    address, delays = f"127.0.0.1:{next(free_ports())}", []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as thread:
        (config := Path(folder) / "buffer.yaml").write_text("run_dir: store")
        with subprocess.Popen([sys.executable, "-m", "tercet", "buffer", config, "--listen", address]) as buffer:
            try:
                for table in map(str, range(ROUNDS)):
                    with BufferWriter(address, table):
                        seen = thread.submit(end_seen_at, address, table)
                        time.sleep(0.2)
                        releasing = time.perf_counter()
                    delays.append(seen.result() - releasing)
            finally:
                buffer.kill()
    print(f"Worst of {ROUNDS}: {max(delays) * 1000:.0f} ms from release to end-of-data (target: {TARGET_S:g} s).")
    sys.exit(max(delays) > TARGET_S)


if __name__ == "__main__":
    main()
