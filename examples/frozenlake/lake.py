from typing import Any


def from_map(row: dict[str, Any]) -> dict[str, Any]:
    """`kwargs` is passed to gymnasium.make."""
    return {"kwargs": {"desc": row["map"].split("/"), "is_slippery": False}}


def describe(env: Any, position: int) -> str:
    cells = [
        f"[{cell}]" if place == position else cell for place, cell in enumerate(env.unwrapped.desc.astype(str).flat)
    ]
    width = env.unwrapped.ncol
    return (
        "".join(" ".join(cells[start : start + width]) + "\n" for start in range(0, len(cells), width))
        + "Left, down, right or up?"
    )
