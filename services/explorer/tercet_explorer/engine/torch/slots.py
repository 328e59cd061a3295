"""The KV cache's bookkeeping: which slots are free, and which hold a prefix that is worth keeping.

A slot has room for one token's keys and values in every layer. Nothing here touches a tensor.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np

from tercet.models.trees import Ints, common_length

SCRATCH_SLOT = 0  # never handed out: padding writes here


@dataclass(eq=False)
class _Node:
    """A run of tokens in the prefix tree."""

    tokens: Ints
    slots: Ints
    parent: "_Node | None"
    children: dict[int, "_Node"] = field(default_factory=dict)  # by their first token


class SlotPool:
    """Hands out slots 1 to `count`. One is free when no row holds it and the prefix tree does not name it."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.clear()

    def clear(self) -> None:
        """Free every slot, as is needed when the weights change."""
        self.room = self.count  # slots that no row holds, which can all be taken
        self._holders = np.zeros(self.count + 1, np.int32)
        self._is_remembered = np.zeros(self.count + 1, np.bool_)
        # A stack with the lowest on top, so that a light load touches little memory.
        self._free = np.arange(self.count, 0, -1)
        self._free_count = self.count
        self._root = _Node(np.empty(0, np.int64), np.empty(0, np.int64), None)
        # Least recently used first. A node is always before its parent, so the first one is a leaf.
        self._nodes: OrderedDict[_Node, None] = OrderedDict()

    def take(self, count: int) -> Ints:
        """Hold `count` unused slots, at most `room`. The least recently used prefixes make way for them."""
        while self._free_count < count:
            self._forget_oldest()
        self._free_count -= count
        slots = self._free[self._free_count : self._free_count + count][::-1].copy()
        self.hold(slots)
        return slots

    def hold(self, slots: Ints, holders: int = 1) -> None:
        """Keep slots from being taken, until each holder has released them."""
        self.room -= int(np.count_nonzero(self._holders[slots] == 0))
        self._holders[slots] += holders

    def release(self, slots: Ints) -> None:
        self._holders[slots] -= 1
        unheld = slots[self._holders[slots] == 0]
        self.room += len(unheld)
        self._set_free(unheld[~self._is_remembered[unheld]])

    def find(self, tokens: Ints) -> Ints:
        """The slots of the longest prefix of the tokens that is remembered."""
        path = self._walk(tokens)
        self._mark_used(path)
        return np.concatenate([node.slots for node in path])

    def remember(self, tokens: Ints, slots: Ints) -> None:
        """Note that held slots have the keys and values of a sequence. What the tree has of it already stays."""
        path = self._walk(tokens)
        known = sum(len(node.tokens) for node in path)
        if known < len(tokens):
            leaf = _Node(tokens[known:].copy(), slots[known:].copy(), path[-1])
            path[-1].children[int(leaf.tokens[0])] = leaf
            self._is_remembered[leaf.slots] = True
            path.append(leaf)
        self._mark_used(path)

    def _walk(self, tokens: Ints) -> list[_Node]:
        """The nodes from the root that spell the longest known prefix. A node is split where the tokens leave it."""
        path, position = [self._root], 0
        while position < len(tokens):
            child = path[-1].children.get(int(tokens[position]))
            if child is None:
                break
            length = common_length(child.tokens, tokens[position:])
            if length < len(child.tokens):
                child = _split(child, length)
            path.append(child)
            position += length
        return path

    def _mark_used(self, path: list[_Node]) -> None:
        for node in reversed(path[1:]):
            self._nodes[node] = None
            self._nodes.move_to_end(node)

    def _forget_oldest(self) -> None:
        leaf, _ = self._nodes.popitem(last=False)
        assert leaf.parent and not leaf.children
        del leaf.parent.children[int(leaf.tokens[0])]
        self._is_remembered[leaf.slots] = False
        self._set_free(leaf.slots[self._holders[leaf.slots] == 0])

    def _set_free(self, slots: Ints) -> None:
        self._free[self._free_count : self._free_count + len(slots)] = slots[::-1]
        self._free_count += len(slots)


def _split(node: _Node, length: int) -> _Node:
    """Move a node's first `length` tokens to a new parent, and return that."""
    assert node.parent
    upper = _Node(node.tokens[:length].copy(), node.slots[:length].copy(), node.parent)
    node.parent.children[int(upper.tokens[0])] = upper
    node.tokens = node.tokens[length:].copy()
    node.slots = node.slots[length:].copy()
    node.parent = upper
    upper.children[int(node.tokens[0])] = node
    return upper
