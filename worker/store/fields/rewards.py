"""Rewards that are given by uid, before or after their rollouts arrive."""

import re
from collections.abc import Iterable, Mapping, Sequence

from rollq.core.errors import InvalidInput
from rollq.worker.store.admission import holds
from rollq.worker.store.fields.late_fields import check_reward, set_reward
from rollq.worker.store.ledger import Ledger
from rollq.worker.store.model.entities import EarlyRewards
from rollq.worker.store.model.formats import Offer
from rollq.worker.store.model.groups import Group, Item, Member

# Any part of an eid may hold slashes, so a uid's tid may end wherever a run and a step follow.
_RUN_AND_STEP = re.compile(r"(?=/-?\d+/-?\d+/)")


def _handles(uid: str) -> list[str]:
    return [uid[: found.start()] for found in _RUN_AND_STEP.finditer(uid) if "/" in uid[: found.start()]]


def _not_a_uid(key: str) -> InvalidInput:
    return InvalidInput(
        f"{key!r} is not an eid.uid. A rid can come again after a crash, and its reward would go to another "
        'rollout. Write set_rewards({experience.eid.uid: reward}, per="run") with any step of the episode'
    )


def _reward(item: Item, offer: Offer) -> None:
    # A run that was discarded from an open group may have been written again, as another episode.
    group, episode = item.group, (item.member.run, item.record.write)
    run = [one for one in group.members if (one.run, group.records[one.record].write) == episode]
    if offer.reward is not None:
        set_reward(run if offer.per_run else [item.member], offer.reward)


def give(ledger: Ledger, given: Mapping[str, float], source: str | None, *, per_run: bool) -> None:
    """Give each reward to its rollout, or keep it until that arrives. With no `source`, any will do."""
    if "reward" not in ledger.config.required:
        raise InvalidInput(f"{ledger.label} takes no rewards by id: it lacks require_reward=True")
    for key, reward in given.items():
        check_reward(ledger, reward)
        if not _handles(key):
            raise _not_a_uid(key)
    handles = [handle for uid in given for handle in (uid, uid.rpartition("/")[0], *_handles(uid))]
    groups = [
        one for one in ledger.groups.load(holds.BY_HANDLE, keys=handles) if source in (None, one.source)
    ]
    named: dict[str, list[Item]] = {}
    for group in sorted(groups, key=lambda group: group.id):
        for member in group.members:
            named.setdefault(group.uid(member), []).append(Item(group, member))
    for rid in given.keys() - named.keys() & {_rid(group, one) for group in groups for one in group.members}:
        raise _not_a_uid(rid)

    early = ledger.track(EarlyRewards)
    kept = early.some(given.keys() - named.keys())
    for uid, reward in given.items():
        offer = Offer(reward, ledger.now, source, per_run)
        if items := named.get(uid):
            # Only a writer that chooses its own suffixes can have several. Those that still wait come first.
            _reward(min(items, key=lambda item: (item.member.reward is not None, not item.group.hold)), offer)
        elif uid not in kept:
            early.add(EarlyRewards(uid, [offer], ledger.now))
        elif all(one.source != source for one in kept[uid].offers):
            kept[uid].offers.append(offer)
    holds.review(ledger, groups)


def _rid(group: Group, member: Member) -> str:
    return f"{group.tid}/{member.run}"


def hand_out(ledger: Ledger, groups: Sequence[Group], first: int) -> None:
    """Give the items from position `first` on the rewards that came before them."""
    new = [Item(group, one) for group in groups for one in group.members if one.position >= first]
    keys = [key for group, member in new for key in (group.uid(member), _rid(group, member))]
    early = ledger.track(EarlyRewards)
    if not (kept := early.some(keys)):
        return
    runs: dict[tuple[str, str], list[Item]] = {}
    for item in new:
        group, member = item
        if member.drop_reason is None:
            runs.setdefault((_rid(group, member), group.source), []).append(item)
        if row := kept.get(group.uid(member)):
            for offer in [one for one in _of_source(row.offers, group.source) if not one.steps][:1]:
                _reward(item, offer)
                row.offers.remove(offer)
    for (rid, source), steps in runs.items():
        if rid in kept:
            _claim_by_rid(kept[rid].offers, source, steps)
    early.remove([row for row in kept.values() if not row.offers])


def _of_source(offers: Iterable[Offer], source: str) -> list[Offer]:
    return [offer for offer in offers if offer.source in (None, source)]


def _claim_by_rid(offers: list[Offer], source: str, steps: Sequence[Item]) -> None:
    """0.2 stored rewards by rid. Each goes to a step number once; a repeat is another rollout's."""
    numbers = {member.step for _, member in steps}
    for offer in _of_source(offers, source):
        if offer.steps.isdisjoint(numbers):
            offer.steps, offer.source = offer.steps | numbers, source
            for item in steps:
                _reward(item, offer)
            return
        offers.remove(offer)
