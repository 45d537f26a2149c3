"""The least used first, and among those the oldest, the newest, or any.

Their keys are pure functions of an item's position and uses. So a use that is given back restores its place.
"""

from rollq.worker.store.model.groups import Member
from rollq.worker.store.model.queue import Key
from rollq.worker.store.policies.base import Policy, hash_of_use


class Fifo(Policy):
    def key(self, member: Member) -> Key:
        return float(member.uses), member.position


class Newest(Policy):
    def key(self, member: Member) -> Key:
        return float(member.uses), -member.position


class Shuffle(Policy):
    def key(self, member: Member) -> Key:
        return float(member.uses), hash_of_use(self.config.seed, member) >> 1

    def groups_for(self, items: int) -> int:
        return items
