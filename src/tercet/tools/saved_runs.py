"""The config of a run that has a folder."""

from collections.abc import Sequence
from pathlib import Path

from tercet.config import Config, load_saved_config
from tercet.errors import TercetError


def run_config(run_dir: Path, overrides: Sequence[str] = ()) -> Config:
    """The settings that a run last started with. Raises for the folder of a buffer that ran alone."""
    config = load_saved_config(run_dir, overrides)
    if not isinstance(config, Config):
        raise TercetError(f"{run_dir} belongs to a buffer without a run, so nothing was trained.")
    return config
