"""The config's `monitor` section."""

from typing import Literal

from pydantic import Field

from tercet.config.base import Section


class MonitorConfig(Section):
    """Where the metrics go, besides `metrics.jsonl`. [Monitoring](monitoring.md#monitors) has the details."""

    backends: list[Literal["tensorboard", "wandb", "mlflow"]] = Field(
        ["tensorboard"],
        description="Where metrics are logged: any of `tensorboard`, `wandb` and `mlflow`. The last two need Tercet's "
        "extras of those names.",
    )
    project: str = Field(
        "tercet",
        min_length=1,
        max_length=128,
        description="The W&B project, or the MLflow experiment, that the run is logged under.",
    )
    name: str | None = Field(
        None, min_length=1, description="The run's name in W&B or MLflow. Unset: the name of its folder."
    )
    prometheus: bool = Field(False, description="Have `tercet run` give each service a Prometheus endpoint.")
    mute: list[Literal["no_signal", "truncated", "entropy", "gap", "trainer_idle", "explorer_idle"]] = Field(
        [], description="The names of [warnings](monitoring.md#warnings) that this run should not give."
    )
