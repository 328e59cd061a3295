from tercet.config.load import load_config, save_config
from tercet.config.schema import Config

__all__ = ["Config", "load_config", "save_config"]
