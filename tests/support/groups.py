import json

import numpy as np

from tercet.records import wire
from tercet.records.experience import Experience, Group


def experience(prompt, reply, **fields):
    mask = np.array([0] * len(prompt) + [1] * len(reply), np.uint8)
    fields.setdefault("logprobs", mask * np.float32(-3))
    return Experience(np.array([*prompt, *reply], np.int32), mask, **fields)


def group_of(rewards, table="train", id="1.0", **fields):
    return Group([experience([2, 3], [4, 5], reward=r, episode=i, **fields) for i, r in enumerate(rewards)], id, table)


def entry_for(assignment, version, rewards=(0.0, 1.0), error=None):
    """The stream entry that a worker would send."""
    group = group_of(rewards, assignment.table, assignment.id, version=version)
    group.task_id, group.error = json.loads(assignment.task_json)["id"], error
    return {b"group": wire.encode_group(group), b"lease": assignment.lease.encode()}
