"""Reinforcement-learning fine-tuning for language models. docs/api.md lists what is public."""

__version__ = "0.1.0"
