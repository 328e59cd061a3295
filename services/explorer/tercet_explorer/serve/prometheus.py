"""Serve mode's metrics as Prometheus text."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

MEDIA_TYPE = CONTENT_TYPE_PLAIN_0_0_4


@dataclass
class _Collected:
    """Stands in for a registry."""

    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def as_text(metrics: Mapping[str, float]) -> bytes:
    """Render metrics, so that `rollout/model_0/model_version` becomes `tercet_rollout_model_version{engine="0"}`."""
    families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
    for key, value in metrics.items():
        engine = re.findall(r"/model_(\d+)/", key)
        name = "tercet_" + re.sub(r"/(model_\d+/)?", "_", key)
        if name not in families:
            only_grows = key.endswith("_count") and "waiting" not in key
            kind = CounterMetricFamily if only_grows else GaugeMetricFamily
            description = re.sub(r"\d+", "{i}", key)
            families[name] = kind(name, description, labels=["engine"] if engine else [])
        families[name].add_metric(engine, value)
    return generate_latest(_Collected(families.values()))
