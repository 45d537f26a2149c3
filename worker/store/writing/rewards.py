"""Rewards that are given by uid or rid, before or after their rollouts arrive.

Ids come again: after a reset, or when an explorer repeats its steps. So a reward goes to each step number
once, and a step that it has already had is the start of another rollout, which needs a reward of its own.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter

from sqlalchemy import select

from rollq.worker.store.db.statements import BUFFER, ZERO, Lookup
from rollq.worker.store.model import formats
from rollq.worker.store.model.entities import Item, Lane, Reward
from rollq.worker.store.model.formats import Offer
from rollq.worker.store.model.ledger import Ledger
from rollq.worker.store.model.schema import items, rewards
from rollq.worker.store.model.working_set import ANY_ITEM

# Adding zero keeps the planner from reaching these through all of the buffer's held items, or rewards.
HELD_BY_KEY = ANY_ITEM.where(items.c.lane + ZERO == Lane.HELD, items.c.scope + ZERO == BUFFER)
_NAMED = Lookup(HELD_BY_KEY.where(items.c.hold > ZERO), items.c.uid), Lookup(HELD_BY_KEY, items.c.rid)
_OFFERS = Lookup(
    select(rewards.c.key, rewards.c.offers, rewards.c.position).where(rewards.c.buffer_id == BUFFER),
    rewards.c.key,
)
_OF_ITEMS = Lookup(select(rewards.c.key).where(rewards.c.buffer_id + ZERO == BUFFER), rewards.c.position)
_KEYS, _COLUMNS = ("buffer_id", "key"), ("offers", "position", "created_at")


def _step(item: Item) -> int:
    return int(item.uid.removeprefix(f"{item.rid}/").partition("/")[0])


class _Key:
    """The offers under one uid or rid, oldest first."""

    def __init__(self, offers: list[Offer], position: int | None) -> None:
        self.offers = offers
        self.position = position

    def of(self, source: str | None) -> list[Offer]:
        return [one for one in self.offers if source is None or one.source in (None, source)]

    def bind(self, offer: Offer, item: Item) -> None:
        offer.steps.add(_step(item))
        offer.source, offer.write = item.source, item.write_start
        self.position = item.position

    def claim(self, item: Item) -> Offer | None:
        """The offer that is meant for an item which has just arrived."""
        for offer in self.of(item.source):
            if _step(item) not in offer.steps or offer.write == item.write_start:
                self.bind(offer, item)
                return offer
            self.offers.remove(offer)
        return None

    def follow(self, rollout: Sequence[Item], reward: float | None, now: float) -> None:
        """Keep a rollout's reward for those of its steps that are still to come."""
        offer = next((one for one in self.of(rollout[0].source) if one.steps), None)
        if offer is None:
            self.offers.insert(0, offer := Offer(None, now))
        if offer.reward is None:
            offer.reward = reward
        for item in rollout:
            self.bind(offer, item)


@contextmanager
def _keys(ledger: Ledger, names: Iterable[str]) -> Iterator[dict[str, _Key]]:
    """Load the offers under these names, and save what the block changes."""
    keys = {name: _Key([], None) for name in names}
    stored = {name: (offers, position) for name, offers, position in ledger.all(_OFFERS, keys=keys)}
    keys |= {name: _Key(formats.OFFERS.read(offers), position) for name, (offers, position) in stored.items()}
    yield keys
    new: list[tuple[object, ...]] = []
    changed: list[tuple[object, ...]] = []
    spent = []
    for name, key in keys.items():
        identity = ledger.buffer.id, name
        if not key.offers:
            spent += [identity] * (name in stored)
            continue
        values = (
            formats.OFFERS.write(key.offers),
            key.position if all(one.steps for one in key.offers) else None,
        )
        if values != stored.get(name):
            (changed if name in stored else new).append((*values, ledger.now, *identity))
    ledger.transaction.insert_many(rewards, _COLUMNS + _KEYS, new)
    ledger.transaction.update_many(rewards, _KEYS, _COLUMNS, changed)
    ledger.transaction.delete_many(rewards, _KEYS, spent)


def hand_out(ledger: Ledger, arrived: Sequence[Item]) -> None:
    """Give new items the rewards that came before them. One with a reward of its own uses them up as well."""
    named = [
        (item, name) for item in arrived for name in (item.uid, item.rid) if name and not item.drop_reason
    ]
    with _keys(ledger, (name for _, name in named)) as keys:
        claims = [(offer, item) for item, name in named if (offer := keys[name].claim(item))]
    for offer, item in sorted(claims, key=lambda claim: claim[0].at):
        if offer.reward is not None and item.reward_source == Reward.MISSING:
            item.give_reward(offer.reward)


def _rollouts(held: Iterable[Item]) -> list[list[Item]]:
    """Tell apart the rollouts among items with the same id. They come oldest first."""
    found: list[list[Item]] = []
    latest: dict[str, tuple[list[Item], set[int]]] = {}
    # The steps of one write belong together, even if only some of them repeat what is still held.
    writes: dict[tuple[int, str], list[Item]] = {}
    for item in sorted(held, key=attrgetter("position")):
        writes.setdefault((item.write_start, item.source), []).append(item)
    for (_, source), written in writes.items():
        rollout, steps = latest.get(source, ([], set()))
        if not rollout or not steps.isdisjoint(map(_step, written)):
            rollout, steps = latest[source] = [], set()
            found.append(rollout)
        rollout += written
        steps.update(map(_step, written))
    return found


def give(ledger: Ledger, given: Mapping[str, float], source: str | None) -> list[Item]:
    """Give each reward to the oldest rollout that lacks one, or keep it for the next. Returns those held."""
    held = {item.position: item for query in _NAMED for item in ledger.load(query, keys=given)}
    by_name: dict[str | None, list[Item]] = {}
    for item in held.values():
        for name in (item.uid, item.rid) if source in (None, item.source) else ():
            by_name.setdefault(name, []).append(item)
    with _keys(ledger, given) as keys:
        for name, reward in given.items():
            if rollouts := _rollouts(by_name.get(name, ())):
                _reward_held(keys[name], rollouts, reward, ledger.now)
                continue
            offers = keys[name].of(source)
            if owed := [one for one in offers if one.reward is None]:
                owed[0].reward = reward
            elif all(one.steps for one in offers):
                keys[name].offers.append(Offer(reward, ledger.now, source))
    return list(held.values())


def _reward_held(key: _Key, rollouts: list[list[Item]], reward: float, now: float) -> None:
    # If none lacks a reward, this one is a second opinion on the latest, and the first wins.
    rollout = next((one for one in rollouts if not all(item.has("reward") for item in one)), rollouts[-1])
    for item in rollout:
        if not item.has("reward"):
            item.give_reward(reward)
    if rollout is [one for one in rollouts if one[0].source == rollout[0].source][-1]:
        key.follow(rollout, reward, now)


def give_up(ledger: Ledger, dropped: Iterable[Item]) -> None:
    """Note that these items are dropped, so that a reward which still comes goes to no other rollout."""
    named = [(item, item.rid) for item in dropped if item.rid and not item.has("reward")]
    with _keys(ledger, (name for _, name in named)) as keys:
        for item, name in named:
            keys[name].follow([item], None, ledger.now)


def forget(ledger: Ledger, positions: Iterable[int]) -> None:
    """Delete the rewards that went to items which are being deleted."""
    rows = [(ledger.buffer.id, name) for name in ledger.column(_OF_ITEMS, keys=positions)]
    ledger.transaction.delete_many(rewards, _KEYS, rows)
