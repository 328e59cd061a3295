"""Draw the example's pictures, and write its task files beside this script."""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

SIDE = 128  # of a picture, in pixels
COLOURS = ("red", "green", "blue", "yellow")
CORNERS = {"circle": 64, "square": 4, "triangle": 3}
QUESTION = "What is in this picture?"
ROWS = {"train": 12, "test": 8}  # few, since on a CPU the vision tower takes seconds for each


def picture(colour: str, shape: str, numbers: random.Random) -> Image.Image:
    """One shape on white, of a random size and in a random place."""
    radius = numbers.randint(30, 50)
    centre = [numbers.randint(radius, SIDE - radius) for _ in "xy"]
    image = Image.new("RGB", (SIDE, SIDE), "white")
    ImageDraw.Draw(image).regular_polygon((*centre, radius), CORNERS[shape], fill=colour)
    return image


def main(folder: Path) -> None:
    numbers = random.Random(0)
    kinds = [(colour, shape) for colour in COLOURS for shape in CORNERS]
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    for split, count in ROWS.items():
        with (folder / f"{split}.jsonl").open("w") as tasks:
            numbers.shuffle(kinds)
            for number in range(count):
                colour, shape = kinds[number % len(kinds)]
                path = f"pictures/{split}-{number}.png"
                picture(colour, shape, numbers).save(folder / path)
                print(json.dumps({"prompt": QUESTION, "image": path, "colour": colour, "shape": shape}), file=tasks)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent)
