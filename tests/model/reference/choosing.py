"""What goes into a batch."""

from collections import Counter
from dataclasses import dataclass

from tests.model.reference.items import Reader

_DECAY = 2


def whose_turn(mix, served, among):
    """The source that is furthest behind its share."""
    return min(among, key=lambda source: ((served[source] + 0.5) / mix[source], source))


def turns(mix, count, served=()):
    """Where the sources stand after so many more turns."""
    served = Counter(served)
    for _ in range(count):
        served[whose_turn(mix, served, mix)] += 1
    return served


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
    oldest_version_first: bool
    waiting_since: int | None

    def _key(self, item):
        """The lowest comes first. Where chance decides, keys are equal."""
        reader, standing = self.reader, self.reader.standings[item]
        uses = len(standing.uses)
        if reader.weighted:
            return ()
        if reader.order == "priority":
            late = self.waiting_since and not self.mix and item.position >= self.waiting_since
            return item.write_start if late else 0, _DECAY * uses - item.priority
        place = {"fifo": item.position, "newest": -item.position, "shuffle": 0}[reader.order]
        return standing.group_version if self.oldest_version_first else 0, uses, place

    def offers(self):
        """Each unit that could be served, as a tuple of items, with its key."""
        offers = {}
        for item in sorted(self.available, key=self._key):
            members = [item] if self.unit == "items" else filter(self.reader.is_usable, item.group.members)
            offers.setdefault(tuple(members), self._key(item))
        return offers

    def choose(self, served_items, *, borrow, last=False):
        """The units of the batch, and whether it is full. Ties go to what the worker has served."""
        offers, served, chosen = self.offers(), Counter(self.served), []
        places = {item: place for place, item in enumerate(served_items)}
        # Of the rest, take those that agree best with the worker: it stopped, or it found too little.
        sign = -1 if places else 1
        while self.unit == "tokens" or len(chosen) < self.size:
            candidates = list(offers)
            if self.mix:
                sources = {unit[0].source for unit in offers}
                mix = dict.fromkeys(sources if last else (), 1e-18) | self.mix
                among = mix.keys() & sources if borrow or last else mix
                source = whose_turn(mix, served, among) if among else None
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

    def chance(self, unit):
        """In a single weighted draw without a mix."""

        def weight(members):
            return sum(item.priority for item in members) / len(members)

        return weight(unit) / sum(map(weight, self.offers()))
