"""The config: its keys, and how it is read from a file and saved in a run folder."""

from tercet.config.load import load_buffer_config, load_config, load_saved_config, save_config
from tercet.config.schema import BufferOnlyConfig, Config

__all__ = ["BufferOnlyConfig", "Config", "load_buffer_config", "load_config", "load_saved_config", "save_config"]
