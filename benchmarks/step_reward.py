"""The reward of the step benchmark, on both sides."""


def spread(completions: list[object], **_: object) -> list[float]:
    """Costs nothing and differs within every group, so that no group can be skipped."""
    return [index % 8 / 8 for index in range(len(completions))]
