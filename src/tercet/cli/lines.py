"""The results of `status`, `eval` and `leaks`, as lines of text."""

import linecache
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tercet.tools.leaks.growth import Suspect

_SCORE = re.compile(r"eval/(?:(?P<set>[^/]+)/)?(?P<kind>mean|pass)@(?P<k>\d+)")
_MEMORY_KINDS = {
    "python": "Python objects",
    "tensors": "live tensors",
    "cuda": "CUDA memory",
    "resident": "resident memory",
}


def status_lines(report: Mapping[str, Any]) -> Iterator[str]:
    detail = f": {report['detail']}" if report["detail"] else ""
    yield f"state        {report['state']}{detail}"
    if report["state"] != "no run":
        of_steps = f" of {report['steps']}" if report["steps"] else ""
        checkpoints = ", ".join(str(step) for step in report["checkpoints"])
        queues = {name.replace("_", " "): count for name, count in report["queues"].items()}
        yield f"step         {report['step']}{of_steps}"
        yield f"version      {'none yet' if report['version'] is None else report['version']}"
        yield f"checkpoints  {checkpoints or 'none yet'}"
        yield f"queues       {_listed(queues)}"
        yield f"drops        {_listed(report['drops'])}"
    if served := report["served"]:
        totals = {name: served.get(name, 0) for name in ("recorded", "rewarded", "untrainable", "expired")}
        yield f"choices      {_listed(totals)}"
    for name, table in report["tables"].items():
        writers = "ended" if table["ended"] else f"{table['holders']} holding"
        yield f"table        {name}: {table['groups']} groups, {table['unread']} unread, {writers}"
    for reason, count in report["dead_letters"].items():
        yield f"dead letter  {count} x {reason}"
    for service in report["services"]:
        address = service["address"] or ""
        yield f"service      {service['name']:<9} pid {service['pid']:<8} {address:<22} {service['health']}"


def evaluation_lines(metrics: Mapping[str, float]) -> Iterator[str]:
    scores = [score for key in metrics if (score := _SCORE.fullmatch(key))]
    scores.sort(key=lambda score: (score["set"] or "", score["kind"], int(score["k"])))
    for score in scores:
        key, name = score[0], f"{score['kind']}@{score['k']}"
        error = f" ± {metrics[f'{key}_se']:.3f}" if f"{key}_se" in metrics else ""
        yield f"{score['set'] or 'all':<20} {name:<10} {metrics[key]:.3f}{error}"
    step = "" if metrics["step"] is None else f"Step {metrics['step']}: "
    counts = ", ".join(f"{metrics[f'eval/{name}']:g} {name}" for name in ("samples", "unscored", "dropped"))
    yield f"{step}{counts}."


def leak_lines(suspects_by_part: Mapping[str, list[Suspect]]) -> Iterator[str]:
    for part, suspects in suspects_by_part.items():
        yield f"{part}: {'keeps growing' if suspects else 'no leak found'}"
        for suspect in suspects:
            growth = f"  {suspect.bytes_per_call:,.0f} bytes a call in {_MEMORY_KINDS[suspect.kind]}"
            if suspect.file:
                yield f"{growth} from {suspect.file}:{suspect.line}"
                yield f"      {linecache.getline(suspect.file, suspect.line or 0).strip()}"
            else:
                yield f"{growth}, outside Python's view"


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.items()) or "none"
