"""One buffer. Each verb of the wire protocol is a method that takes the request and checks the reply."""

import copy
from collections import Counter
from types import SimpleNamespace

from tests.model.reference import chores
from tests.model.reference.administering import Administering
from tests.model.reference.consuming import Consuming
from tests.model.reference.items import Reader
from tests.model.reference.producing import Producing
from tests.model.reference.rules import TICK, Refusal, Violation, same

_DEFAULTS = {
    **dict.fromkeys(
        ("consumer", "reader", "launch", "epoch", "floor", "version", "since", "slot", "request_id", "source")
    ),
    **dict.fromkeys(("ack", "nack", "void", "renew", "give_back"), ()),
    **dict.fromkeys(("ahead", "resumed", "restore", "failed"), False),
    "dp_rank": 0,
    "dp_size": 1,
}
_APPLIED_ONCE = ("reward", "discard", "reset", "prioritize", "drop", "update", "end", "acquire")
_APPLIED_ONCE += ("release", "drop_consumer", "drop_reader")


class _Refused(dict):
    """Stands for a reply that was an error. A verb that gets as far as looking at it expected none."""

    def __getitem__(self, _):
        raise StopIteration


class Buffer(Producing, Consuming, Administering):
    def __init__(self, config):
        self.config = dict(config)
        requires = {*config.get("requires", ()), *["reward"] * config.get("require_reward", False)}
        self.main = Reader(None, config["order"], config["max_uses"], requires, True, "weighted" in config)
        self.readers = {None: self.main}
        self.items, self.timed_out = [], set()
        self.early_rewards = {}
        self.now = self.full_at = self.maybe_full_at = 0
        self.judged = set()
        """The fields that a reader other than the main one has set."""
        self.ended, self.writers, self.finished = False, {}, set()
        self.group_items = 1
        self.served = Counter()
        """Each source's units in batches since the mix last changed."""
        self.slots, self.known_slots, self.cancelled_slots = {}, set(), set()
        self.abandoned = []
        """The half-assembled groups whose explorers are gone."""
        self.trainer_version = None
        self.on_pace = True
        """Whether all have kept to the pace so far, in which case it promises to waste nothing."""
        self._receipts, self._applied, self._launches = {}, set(), set()

    def see(self, verb, body, reply):
        request = SimpleNamespace(**_DEFAULTS | body)
        try:
            # A refused request changes nothing, so it is tried on a copy.
            if "error" in reply:
                copy.deepcopy(self)._apply(verb, request, _Refused(error=reply["error"]))
            else:
                self._apply(verb, request, reply)
        except Refusal as refusal:
            same(reply.get("error", "no error"), refusal.code, refusal.rule)
            return
        except StopIteration:
            pass
        if "error" in reply:
            raise Violation(f"a {verb} that is in order is not refused", reply["message"])

    def _apply(self, verb, request, reply):
        if verb == "set" and not self._is_first(request.write_id):
            return
        if verb in ("prioritize", "drop", "set"):
            self._check_setter(request)
        if verb not in _APPLIED_ONCE or self._is_first(request.request_id):
            getattr(self, f"_{verb}")(request, reply)

    def _is_first(self, request_id):
        first = request_id not in self._applied
        self._applied.add(request_id)
        return first

    def stored(self):
        return [item for item in self.items if not item.deleted]

    def tick(self):
        self.now += TICK

    def upkeep(self, stored, evicted, held):
        for reader in self.readers.values():
            for consumer in [one for one in reader.consumers if one.active and one.lease_until < self.now]:
                self._end_lease(consumer, died=True)
        # What was evicted may have been deleted at once.
        chores.evict(self, evicted | ({item.position for item in self.items} - stored), must=False)
        chores.end_waits(self, stored, held)
        chores.apply_retention(self, stored)
