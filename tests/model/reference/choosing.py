"""What goes into a batch."""

from collections import Counter
from dataclasses import dataclass

from tests.model.reference.items import Reader

_DECAY = 2


def whose_turn(mix, served, among):
    """The source that is furthest behind its share."""
    return min(among, key=lambda source: ((served[source] + 0.5) / mix[source], source))


def tokens(items):
    return sum(item.tokens for item in items)


@dataclass
class Choosing:
    reader: Reader
    unit: str
    size: int
    available: list
    mix: dict | None
    served: Counter
    optional: set
    """The sources that are passed over when they have nothing."""
    paced: bool
    waiting_since: int | None
    resting: list
    stopped_at: str | None = None
    """The source whose turn it last was."""

    def _key(self, item):
        """The lowest comes first. Where chance decides, keys are equal."""
        reader, uses = self.reader, len(self.reader.standings[item].uses)
        if reader.weighted:
            return ()
        if reader.order == "priority":
            late = self.waiting_since and not self.mix and item.position >= self.waiting_since
            return item.write_start if late else 0, _DECAY * uses - item.priority
        place = {"fifo": item.position, "newest": -item.position, "shuffle": 0}[reader.order]
        return reader.version_of(item.group) if self.paced else 0, uses, place

    def offers(self):
        """Each unit that could be served, as a tuple of items, with its key."""
        offers = {}
        for item in sorted(self.available, key=self._key):
            members = [item] if self.unit == "items" else filter(self.reader.is_usable, item.group.members)
            offers.setdefault(tuple(members), self._key(item))
        return offers

    def choose(self, served_items=(), *, last=False):
        """The units of the batch, and whether it is full. Ties go to what the worker has served."""
        offers, served, chosen = self.offers(), Counter(self.served), []
        places = {item: place for place, item in enumerate(served_items)}
        # Of the rest, take those that agree best with the worker: it stopped, or it found too little.
        sign = -1 if places else 1
        while self.unit == "tokens" or len(chosen) < self.size:
            candidates = list(offers)
            if self.mix and self.paced:
                # A pace decides whose turn it is, so only each source's own order is known.
                for turn in served_items[sum(map(len, chosen)) :][:1]:
                    candidates = [unit for unit in offers if unit[0].source == turn.source]
            elif self.mix:
                sources = {unit[0].source for unit in offers}
                mix = dict.fromkeys(sources if last else (), 1e-18) | self.mix
                among = mix.keys() - ((mix.keys() if last else self.optional) - sources)
                source = self.stopped_at = whose_turn(mix, served, among) if among else None
                candidates = [unit for unit in offers if unit[0].source == source]
                served[source] += 1
            if not candidates:
                return chosen, False
            unit = min(candidates, key=lambda u: (offers[u], places.get(u[0], len(places)), sign * tokens(u)))
            total = tokens(unit) + sum(map(tokens, chosen))
            if self.unit == "tokens" and chosen and total > self.size:
                break
            chosen.append(unit)
            del offers[unit]
            if self.unit == "tokens" and total >= self.size:
                break
        return chosen, True

    def is_sure_to_fill(self):
        if self.mix and self.paced:
            borrows = self.optional >= self.mix.keys()
            return (sum if borrows else min)(map(self.count, self.mix)) >= self.size
        # Suspended members come with their groups, but a read need not count on their tokens.
        return self.choose()[1] and (
            self.unit != "tokens" or tokens(self.available + self.resting) >= self.size
        )

    def count(self, source):
        """What a source has, in the read's unit."""
        units = [unit for unit in self.offers() if unit[0].source == source]
        return sum(map(tokens, units)) if self.unit == "tokens" else len(units)

    def chance(self, unit):
        """In a single weighted draw without a mix."""

        def weight(members):
            return sum(item.priority for item in members) / len(members)

        return weight(unit) / sum(map(weight, self.offers()))
