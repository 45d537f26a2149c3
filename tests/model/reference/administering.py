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
        items = self._matching(request.filters)
        self._withdraw(
            self._groups_of(items) if "model_version_min" in request.filters else items, WITHDRAWN[0]
        )
        for key, slot in list(self.slots.items()):
            if slot.version >= request.filters.get("model_version_min", float("inf")):
                self.cancelled_slots.add(key)
                self.free_slot(key)

    def _groups_of(self, items):
        return [item for item in self.stored() if item.group in {one.group for one in items}]

    def _drop(self, request, _):
        self._withdraw(self._groups_of(self._matching({"positions": request.positions})), WITHDRAWN[1])

    def _reset(self, request, _):
        for item in self._groups_of(self._matching(request.filters)):
            standing = self.main.standings[item]
            if standing.uses and not self.main.is_dropped(item):
                self.main.standings[item] = Standing(held=False, resets=standing.resets + 1)
                self.on_pace = False

    def _prioritize(self, request, _):
        for position, priority in request.priorities:
            self.items[position - 1].priority = priority

    def _update(self, request, _):
        if request.changes.get("mix", self.config.get("mix")) != self.config.get("mix"):
            self.served = Counter()
        for name in ("groups_per_version", "max_staleness") if "pace" in request.changes else ():
            self.on_pace &= request.changes["pace"][name] >= self.config["pace"][name]
        self.on_pace &= self.config.get("pace", {}).get("stragglers") == "wait"
        self.config |= request.changes
        self.review_abandoned()

    def _end(self, *_):
        self.ended, self.writers = True, {}

    def _acquire(self, request, _):
        self.writers[request.writer] = request.source
        if self.ended:
            self.ended, self.finished = False, set()
        self.reopen_source(request.source)

    def _release(self, request, _):
        if request.writer in self.writers:
            self.finished |= {self.writers.pop(request.writer)} - {None}
            self.ended = not self.writers
            self.review_abandoned()

    def reopen_source(self, source):
        if source in self.finished:
            self.finished.remove(source)
            self.served = Counter()

    def _drop_consumer(self, request, _):
        if (consumer := self._find(request)) is None:
            raise Refusal("invalid_input", "an unknown consumer cannot be dropped")
        self._end_lease(consumer, died=False, forget=True)
        self.on_pace &= consumer.reader is not self.main

    def _drop_reader(self, request, _):
        if self.readers.pop(request.reader, None) is None:
            raise Refusal("invalid_input", "an unknown reader cannot be dropped")
