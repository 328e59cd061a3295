"""The example's reward."""

import re

COLOURS = {"red", "green", "blue", "yellow"}
SHAPES = {"circle", "square", "triangle"}


def names_both(completions, finish_reasons, colour, shape, **kwargs):
    """Half a point for naming the right colour and no other, and half for the shape. A reply that is cut off gets 0."""
    scores = []
    for text, ending, right_colour, right_shape in zip(completions, finish_reasons, colour, shape, strict=True):
        words = set(re.findall(r"[a-z]+", text.lower()))
        points = 0.5 * (words & COLOURS == {right_colour}) + 0.5 * (words & SHAPES == {right_shape})
        scores.append(points if ending == "stop" else 0.0)
    return scores
