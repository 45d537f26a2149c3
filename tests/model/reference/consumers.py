"""Consumers and the batches that are recorded for them."""

from dataclasses import dataclass, field

from tests.model.reference.items import NO_FLOOR, WITHDRAWN, Reader
from tests.model.reference.rules import Refusal, check, same


def with_rank(ranks, request):
    """Ranks are pairs of `dp_rank` and `dp_size`. Those of a job with another size count for nothing."""
    return {rank for rank in ranks if rank[1] == request.dp_size} | {(request.dp_rank, request.dp_size)}


@dataclass(eq=False)
class Batch:
    status: str
    life: int
    unit: str = ""
    size: int = 0
    items: dict = field(default_factory=dict)
    """Each with its entry as it was served: use count, resets, late reward and late fields."""
    version: int | None = None
    takers: set = field(default_factory=set)
    acks: set = field(default_factory=set)
    shares: dict = field(default_factory=dict)

    def units(self, items=None):
        items = self.items if items is None else items
        return list(dict.fromkeys(item if self.unit == "items" else item.group for item in items))

    @property
    def forgotten(self):
        """A record lasts as long as its oldest item."""
        return bool(self.items) and min(self.items, key=lambda item: item.position).deleted

    def check_share(self, share, request):
        """Shares are fixed, disjoint and even, split no group, and lack only what has been withdrawn."""
        rank, intact = (
            (request.dp_rank, request.dp_size),
            [i for i in self.items if i.dropped not in WITHDRAWN],
        )
        if rank not in self.shares and len(intact) == len(self.items):
            self.shares[rank] = share
        expected = self.shares.get(rank, self.items if request.dp_size == 1 else share)
        same(share, [item for item in expected if item in intact], "a number names one batch")
        known = [one for (_, size), one in self.shares.items() if size == request.dp_size]
        units = [unit for one in known for unit in self.units(one)]
        check(len(units) == len(set(units)), "shares are disjoint, and split no group", known)
        if len(known) == request.dp_size:
            same(sum(map(len, known)), len(self.items), "the shares make up the batch")
            spread = max(len(self.units(one)) for one in known) - min(len(self.units(one)) for one in known)
            check(spread <= 1 or self.unit == "tokens", "shares are even", known)


@dataclass(eq=False)
class Consumer:
    id: str
    name: str | None
    reader: Reader
    launch: str | None = None
    launched: int = 0
    batches: dict = field(default_factory=dict)
    checkpoints: list = field(default_factory=list)
    active: bool = True
    lease_until: float = 0
    waiting: bool = False
    life: int = 0
    """Counts starts and restores."""
    joined: set = field(default_factory=set)
    left: set = field(default_factory=set)
    restored: set = field(default_factory=set)
    rewound: range = range(0)
    """The acknowledged batches that it may void, because it has gone back to before them."""
    voids: int = 0
    read_at: int = 0
    floor: int = NO_FLOOR
    unit: str | None = None
    version: int | None = None

    @property
    def next(self):
        return len(self.batches) + 1

    def numbers(self, status):
        return [number for number, batch in self.batches.items() if batch.status == status]

    def begin_life(self):
        self.life += 1
        self.read_at = 0

    def check_may_void(self, number):
        if self.batches[number].status == "acknowledged" and number not in self.rewound:
            raise Refusal("fenced", "an acknowledged batch is voided only after a restore")

    def void(self, number, *, failed=False, max_attempts=None):
        batch, standings = self.batches[number], self.reader.standings
        if batch.status not in ("open", "acknowledged"):
            return
        batch.status, batch.version = "void", None
        for item, (use, resets, *_) in batch.items.items():
            standing = standings[item]
            if resets == standing.resets:
                standing.uses.discard(use)
                if use > max(standing.uses, default=0):
                    standing.last_used = type(standing).last_used
            standing.attempts += failed
        tired = [i for i in batch.items if failed and max_attempts and standings[i].attempts >= max_attempts]
        for item in batch.items:
            standings[item].dropped |= batch.units([item])[0] in batch.units(tired)

    def acknowledge(self, number, request=None):
        batch = self.batches[number]
        if batch.status == "open":
            batch.acks = with_rank(batch.acks, request) if request else batch.acks
            if request is None or len(batch.acks) == request.dp_size:
                batch.status, self.voids = "acknowledged", 0

    def hand_over(self, request):
        """A real read returns the batch."""
        batch = self.batches[request.number]
        batch.takers = with_rank(batch.takers if batch.life == self.life else set(), request)
        batch.life = self.life
        if request.number >= self.read_at and request.version is not None:
            batch.version = request.version
        if request.number >= self.rewound.stop:
            self.rewound = range(self.rewound.start, 0)
