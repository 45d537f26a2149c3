"""What users keep in pickles: in checkpoints, in caches, and on their way between Ray actors."""

import pickle
from pathlib import Path

import rollq
from tests.upgrade.programs.samples import with_every_field

_ERRORS = (
    "RollqError BufferFull ConfigConflict CorruptItem EndOfStream InvalidInput LeaseLost NotAuthorized "
    "ReadTimeout TooLarge Unavailable UnknownBuffer"
)


def values():
    experience, pair = with_every_field()
    return {
        "experience": experience,
        "pair": pair,
        "eid": experience.eid,
        "task": rollq.Task({"question": 1}, priority=2.0, position=3, epoch=1, key="k", workflow="math"),
        "config": rollq.BufferConfig(name="train", order="priority", group_size=4, require_reward=True),
        "errors": [getattr(rollq, name)("why", write_id="w", position=1) for name in _ERRORS.split()],
    }


def dump(path):
    Path(path).write_bytes(pickle.dumps(values()))
