"""The faults, and the seeded order in which they strike. Each function returns when its fault is over."""

import itertools
import random
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tests.chaos import payloads
from tests.chaos.checker import MIX, ZOMBIE
from tests.chaos.deployment import LAYOUTS, WITH_STORE
from tests.support.service import eventually

# Long enough for NATS to drop a silent peer, for a lease to run out, and for PostgreSQL to end an idle lock.
_LONG_SECONDS = 10.0
_REPEAT_SECONDS = 2.0


def _down(victims, stop, fault):
    for victim in victims:
        getattr(victim, stop)()
    time.sleep(fault.seconds)
    for victim in victims:
        victim.start()


def _kill_worker(site, fault):
    _down([fault.choose(site.workers)], "kill", fault)


def _freeze_worker(site, fault):
    worker = fault.choose(site.workers)
    worker.signal(signal.SIGSTOP)
    time.sleep(fault.seconds)
    worker.signal(signal.SIGCONT)


def _restart_nats(site, fault):
    _down(site.nodes, "stop", fault)
    site.await_leaders()


def _kill_node(site, fault):
    _down([fault.choose(site.nodes)], "kill", fault)
    site.await_leaders()


def _crash_postgres(site, fault):
    _down([site.postgres], "crash", fault)


def _fail_over(site, fault):
    site.pair.primary.crash()
    time.sleep(fault.seconds)
    site.pair.promote()


def _fail_over_to_a_standby_that_is_behind(site, fault):
    pair = site.pair
    pair.standby.crash()
    eventually(pair.cut_waits, timeout=120)
    _down([pair.primary], "stop", fault)
    # Time for the repeats of what was cut off, which only this primary has.
    time.sleep(_REPEAT_SECONDS)
    _fail_over(site, fault)


def _kill_store(site, fault):
    _down([site.store], "kill", fault)


def _kill_clients(site, fault):
    _down(random.Random(fault.seed).sample(site.clients, len(site.clients) // 3), "kill", fault)


def _kill_slot_holder(site, fault):
    explorer = site.client(f"explorer-{fault.choose(list(MIX))}")
    (stall := explorer.folder / f"{explorer.client.name}.stalls").touch()
    eventually(lambda: explorer.has("stalled"), timeout=120)
    explorer.kill()
    stall.unlink()
    time.sleep(fault.seconds)
    explorer.start()


def _make_zombie(site, fault):
    trainer = site.client("trainer")
    # Launches rank by when they were first seen, so one that has not joined yet would be the successor.
    eventually(lambda: trainer.has("batch"), timeout=120)
    thaw = trainer.freeze()
    trainer.start()
    eventually(lambda: trainer.has("batch"), timeout=120)
    time.sleep(fault.seconds)
    thaw()


def _cut(side, site, fault):
    proxies = site.proxies[side]
    before = sum(proxy.cuts for proxy in proxies)
    for proxy in proxies:
        proxy.cut_rate = 0.05
    time.sleep(fault.seconds)
    eventually(lambda: sum(proxy.cuts for proxy in proxies) > before, timeout=120)
    for proxy in proxies:
        proxy.cut_rate = 0


class Kind(NamedTuple):
    strike: Callable
    target: str
    """Faults with the same target take turns."""
    layouts: tuple[str, ...] = tuple(LAYOUTS)


KINDS = {
    "kill a worker": Kind(_kill_worker, "workers"),
    "freeze a worker": Kind(_freeze_worker, "workers"),
    "restart NATS": Kind(_restart_nats, "nats"),
    "kill NATS": Kind(_kill_node, "nats", ("sqlite", "standby", *WITH_STORE)),
    "kill a NATS node": Kind(_kill_node, "nats", ("postgres",)),
    "crash PostgreSQL": Kind(_crash_postgres, "postgres", ("postgres", "folder")),
    "fail over": Kind(_fail_over, "postgres", ("standby",)),
    "fail over to a standby that is behind": Kind(
        _fail_over_to_a_standby_that_is_behind, "postgres", ("standby",)
    ),
    "kill clients": Kind(_kill_clients, "clients"),
    "kill an explorer that holds a slot": Kind(_kill_slot_holder, "clients"),
    ZOMBIE: Kind(_make_zombie, "clients"),
    "cut clients from NATS": Kind(partial(_cut, "clients"), "client links"),
    "cut workers from NATS": Kind(partial(_cut, "workers"), "worker links"),
    "cut workers from PostgreSQL": Kind(
        partial(_cut, "database"), "database links", ("postgres", "folder", "standby")
    ),
    "kill the payload store": Kind(_kill_store, "store", WITH_STORE),
    "kill a client between put and commit": Kind(payloads.kill_before_commit, "clients", WITH_STORE),
}


@dataclass(frozen=True)
class Fault:
    kind: str
    after: float
    """Seconds from the start of its outage."""
    seconds: float
    seed: int

    def choose(self, victims):
        return random.Random(self.seed).choice(victims)


def kinds_for(layout):
    return [name for name, kind in KINDS.items() if layout in kind.layouts]


def plan(layout, count, seed, *, at_once=(1, 1, 2, 3), long_share=0.08):
    """`count` faults, grouped into outages. Every kind comes once before any comes again."""
    draw, kinds = random.Random(f"{layout}/{seed}"), kinds_for(layout)
    deck = itertools.chain.from_iterable(draw.sample(kinds, len(kinds)) for _ in itertools.count())
    outages = []
    while count:
        size = min(draw.choice(at_once), count)
        count -= size
        outages.append(
            [
                Fault(
                    next(deck),
                    after=draw.uniform(0, 0.5),
                    seconds=_LONG_SECONDS if draw.random() < long_share else draw.uniform(0, 1.5),
                    seed=draw.getrandbits(32),
                )
                for _ in range(size)
            ]
        )
    return outages


def strike(site, faults):
    """Run the faults of one outage side by side, and return when the last is over."""
    turns = defaultdict(threading.Lock)

    def run(fault, turn):
        time.sleep(fault.after)
        with turn:
            KINDS[fault.kind].strike(site, fault)

    with ThreadPoolExecutor(len(faults)) as threads:
        list(threads.map(run, faults, [turns[KINDS[fault.kind].target] for fault in faults]))
