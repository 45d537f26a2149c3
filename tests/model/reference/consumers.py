"""Consumers and the batches that are recorded for them."""

from dataclasses import dataclass, field

from tests.model.reference.items import NO_FLOOR, WITHDRAWN, Reader
from tests.model.reference.rules import Refusal, check, same


@dataclass(eq=False)
class Batch:
    status: str
    epoch: int
    """That in which a read last returned it."""
    unit: str = ""
    size: int = 0
    items: dict = field(default_factory=dict)
    """Each with its entry as it was served: use count, resets, late reward and late fields."""
    version: int | None = None
    takers: set = field(default_factory=set)
    acks: set = field(default_factory=set)
    acknowledged_in: int = 0
    shares: dict = field(default_factory=dict)

    def units(self, items=None):
        items = self.items if items is None else items
        return list(dict.fromkeys(item if self.unit == "items" else item.group for item in items))

    @property
    def is_live(self):
        return self.status in ("open", "acknowledged")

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
    batches: dict = field(default_factory=dict)
    checkpoints: list = field(default_factory=list)
    active: bool = True
    lease_until: float = 0
    waiting: str | None = None
    epoch: int = 0
    """Counts starts and restores."""
    started: int = 0
    first: int = 0
    """The batch at which the epoch began."""
    ranks: int = 0
    joined: set = field(default_factory=set)
    left: set = field(default_factory=set)
    read_at: int = 0
    floor: int = NO_FLOOR
    unit: str | None = None
    size: int = 0
    version: int | None = None

    @property
    def next(self):
        return len(self.batches) + 1

    def numbers(self, status):
        return [number for number, batch in self.batches.items() if batch.status == status]

    def begin_epoch(self, epoch, first):
        self.epoch, self.first, self.read_at, self.waiting = epoch, first, 0, None
        for batch in self.batches.values():
            batch.acks = set()

    def takers(self, batch):
        return batch.takers if batch.epoch == self.epoch else set()

    def may_void(self, number):
        """What has been trained on is taken back only by a job that has gone back to before it."""
        batch = self.batches[number]
        return batch.status != "acknowledged" or (number >= self.first and batch.acknowledged_in < self.epoch)

    def check_may_void(self, number):
        if not self.may_void(number):
            raise Refusal("fenced", "an acknowledged batch is voided only after a restore")

    def void(self, number, *, failed=False, max_attempts=None):
        batch, standings = self.batches[number], self.reader.standings
        if not batch.is_live:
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
            batch.acks |= {request.dp_rank} if request else set()
            if request is None or len(batch.acks) == request.dp_size:
                batch.status, batch.acknowledged_in = "acknowledged", self.epoch
        elif request:
            batch.acknowledged_in = self.epoch

    def hand_over(self, request):
        """A real read returns the batch."""
        batch = self.batches[request.number]
        batch.takers, batch.epoch = self.takers(batch) | {request.dp_rank}, self.epoch
        if request.number >= self.read_at and request.version is not None:
            batch.version = request.version
