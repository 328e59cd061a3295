"""The built-in `math` reward."""

from tercet.rewards.math.reward import math_reward

__all__ = ["math_reward"]
