from tercet.config.load import load_config
from tercet.config.schema import Config

__all__ = ["Config", "load_config"]
