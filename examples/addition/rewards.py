"""A reward gets one task's replies and the task's columns, and returns a number (or None) for each reply."""

import re


def correct_sum(completions: list[str], answer: list[str], finish_reasons: list[str], **kwargs: object) -> list[float]:
    """1 for a finished reply whose last number is right."""
    return [
        float(finish_reason == "stop" and re.findall(r"-?\d+(?:\.\d+)?", completion)[-1:] == [str(expected)])
        for completion, expected, finish_reason in zip(completions, answer, finish_reasons, strict=True)
    ]
