"""`tercet status`: where a run stands, whether or not it is running."""

import json
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import psutil
import redis
import sqlalchemy as sa

from tercet import run_folder
from tercet.cli.progress import printable
from tercet.config import BufferOnlyConfig, Config, load_saved_config
from tercet.config.base import MAX_STEPS
from tercet.errors import TercetError
from tercet.net import rpc, streams
from tercet.v1.buffer_pb2 import RunState
from tercet_buffer.db import counters, schema
from tercet_buffer.db.store import Store
from tercet_buffer.run import assignments, snapshots
from tercet_buffer.run.status import count_tables, read_status
from tercet_buffer.tables import stored
from tercet_explorer.jobs import open_queue

_PROBE_S = 2


def show_status(run_dir: Path, *, as_json: bool) -> None:
    config = load_saved_config(run_dir)
    with closing(Store(config)) as store:
        report = report_on(config, store)
    print(json.dumps(report, indent=1) if as_json else printable("\n".join(_lines(report))))


def report_on(config: Config | BufferOnlyConfig, store: Store) -> dict[str, Any]:
    with store.reading() as db:
        report, run_dir = _from_ledger(db), config.run_dir
    if report["state"] == "running" and not config.buffer.url and not _is_in_use(run_dir):
        report |= {"state": "stopped", "detail": "run it again to resume"}
    listing = run_dir / run_folder.SERVICES
    report["services"] = json.loads(listing.read_text()) if listing.exists() else []
    by_process: dict[int, str] = {}  # `http` is the explorer's process
    for service in report["services"]:
        service["health"] = by_process[service["pid"]] = by_process.get(service["pid"]) or _health(
            service, report["queues"]
        )
    return report


def _from_ledger(db: sa.Connection) -> dict[str, Any]:
    status, reason = read_status(db), schema.dead_letters.c.reason
    counts = ("groups", "unread", "holders", "ended")
    return {
        "state": RunState.Name(status.state).removeprefix("RUN_STATE_").lower() if status.state else "no run",
        "detail": status.detail,
        "step": status.step,
        "steps": status.steps if status.steps < MAX_STEPS else None,
        "version": status.version if status.HasField("version") else None,
        "checkpoints": [checkpoint.step for checkpoint in snapshots.checkpoints(db)],
        "queues": {f"assignments_{state}": count for state, count in assignments.count_open(db).items()}
        | {"batches": max(0, stored.last_batch(db, stored.TRAINER) - status.step)},
        "tables": {table.name: {key: getattr(table, key) for key in counts} for table in count_tables(db)},
        "drops": dict(sorted(status.drops.items())),
        "served": counters.read(db),
        "dead_letters": {row[0]: row[1] for row in db.execute(sa.select(reason, sa.func.count()).group_by(reason))},
    }


def _is_in_use(run_dir: Path) -> bool:
    try:
        for name in ("run", "buffer"):
            run_folder.lock(run_dir, name, patience_s=0).close()
    except TercetError:
        return True
    return False


def _health(service: dict[str, Any], queues: dict[str, int]) -> str:
    """Asking Redis also fills in the queues that it holds."""
    try:
        state = psutil.Process(service["pid"]).status()
    except psutil.NoSuchProcess:
        return "dead"
    if state in (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED):
        return "dead" if state == psutil.STATUS_ZOMBIE else "frozen"
    if service["name"] != "redis":
        return "up" if not service["address"] or rpc.is_serving(service["address"], _PROBE_S) else "not answering"
    client = streams.connect_blocking(f"redis://{service['address']}?socket_timeout={_PROBE_S}")
    try:
        queues |= {"jobs": open_queue(client).count, "experiences": client.xlen(streams.EXPERIENCES)}
    except redis.AuthenticationError:
        return "up, but wants TERCET_TOKEN"
    except redis.RedisError:
        return "not answering"
    return "up"


def _lines(report: dict[str, Any]) -> Iterator[str]:
    def listed(counts: dict[str, int]) -> str:
        return ", ".join(f"{name.replace('_', ' ')} {count}" for name, count in counts.items()) or "none"

    yield f"state        {report['state']}{report['detail'] and ': '}{report['detail']}"
    if report["state"] != "no run":
        yield f"step         {report['step']}" + (f" of {report['steps']}" if report["steps"] else "")
        yield f"version      {'none yet' if report['version'] is None else report['version']}"
        yield f"checkpoints  {', '.join(map(str, report['checkpoints'])) or 'none yet'}"
        yield f"queues       {listed(report['queues'])}"
        yield f"drops        {', '.join(f'{reason} {count}' for reason, count in report['drops'].items()) or 'none'}"
    if served := report["served"]:
        totals = {name: served.get(name, 0) for name in ("recorded", "rewarded", "untrainable", "expired")}
        yield f"choices      {listed(totals)}"
    for name, table in report["tables"].items():
        writers = "ended" if table["ended"] else f"{table['holders']} holding"
        yield f"table        {name}: {table['groups']} groups, {table['unread']} unread, {writers}"
    for reason, count in report["dead_letters"].items():
        yield f"dead letter  {count} x {reason}"
    for each in report["services"]:
        yield f"service      {each['name']:<9} pid {each['pid']:<8} {each['address'] or '':<22} {each['health']}"
