"""The verbs of operators."""

from collections import Counter

from tests.model.reference.items import WITHDRAWN, Standing
from tests.model.reference.rules import Refusal


class Administering:
    def _matching(self, filters):
        return [
            item
            for item in self.stored()
            if item.version >= filters.get("model_version_min", 0)
            and item.position in filters.get("positions", [item.position])
        ]

    def _withdraw(self, items, reason):
        for item in items:
            item.dropped = item.dropped or reason
        self._review(items)

    def _discard(self, request, _):
        self._withdraw(self._matching(request.filters), WITHDRAWN[0])
        for key, slot in list(self.slots.items()):
            if slot.version >= request.filters.get("model_version_min", float("inf")):
                self.cancelled_slots.add(key)
                del self.slots[key]

    def _groups_of(self, items):
        return [item for item in self.stored() if item.group in {one.group for one in items}]

    def _drop(self, request, _):
        self._withdraw(self._groups_of(self._matching({"positions": request.positions})), WITHDRAWN[1])

    def _reset(self, request, _):
        for item in self._groups_of(self._matching(request.filters)):
            standing = self.main.standings[item]
            if standing.uses and not self.main.is_dropped(item):
                self.main.standings[item] = Standing(
                    False, standing.group_version, resets=standing.resets + 1
                )
                self.on_pace = False

    def _prioritize(self, request, _):
        for position, priority in request.priorities:
            self.items[position - 1].priority = priority

    def _update(self, request, _):
        if request.changes.get("mix", self.config.get("mix")) != self.config.get("mix"):
            self.served = Counter()
        self.config |= request.changes

    def _end(self, *_):
        self.ended, self.on_pace = True, False

    def _acquire(self, *_):
        self.ended = False

    def _drop_consumer(self, request, _):
        if (consumer := self._find(request)) is None:
            raise Refusal("invalid_input", "an unknown consumer cannot be dropped")
        self._end_lease(consumer, died=False, forget=True)
        self.on_pace &= consumer.reader is not self.main

    def _drop_reader(self, request, _):
        if self.readers.pop(request.reader, None) is None:
            raise Refusal("invalid_input", "an unknown reader cannot be dropped")
