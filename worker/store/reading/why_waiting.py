"""Why a read is waiting, in words."""

from sqlalchemy import func, select

from rollq.core.limits import MIN_INT
from rollq.worker.store.db.statements import BUFFER
from rollq.worker.store.model.entities import ConsumerRecord, Hold, Item, Reward
from rollq.worker.store.model.ledger import Ledger
from rollq.worker.store.model.schema import writers
from rollq.worker.store.reading import reads, selection
from rollq.worker.store.writing import groups

OPEN_WRITERS = select(func.count()).where(writers.c.buffer_id == BUFFER)
_GROUPS_NAMED = 3


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def explain(ledger: Ledger, consumer: ConsumerRecord) -> str:
    buffer, groups = ledger.buffer, consumer.unit == "groups"
    floor = MIN_INT if consumer.floor is None else consumer.floor
    supply = selection.supply(ledger, selection.Want(groups, consumer.wanted, floor))
    if groups:
        facts = [f"wanted {_count(consumer.wanted, 'group')}", f"{supply.groups} ready"]
    else:
        facts = [f"wanted {consumer.wanted}", f"{supply.items} ready"]
    below = buffer.stale - buffer.deleted_stale + buffer.readable - supply.items - supply.resting
    if below > 0 and floor > MIN_INT:
        facts.append(f"{below} below model version {floor}")
        if buffer.unversioned and floor > 0:
            facts[-1] += (
                f" ({buffer.unversioned} were written with no info['model_version'], which counts as 0)"
            )
    if supply.resting:
        facts.append(f"{supply.resting} resting for reuse_cooldown")
    if buffer.held:
        facts.append(f"{buffer.held} held ({_held_groups(ledger)})")
    if ledger.all(reads.LEASED_BY_OTHERS, consumer=consumer.id):
        facts.append("other consumers hold items that may come back")
    [open_writers] = ledger.column(OPEN_WRITERS)
    facts.append(
        "every writer has released it" if buffer.closed else f"{_count(open_writers, 'writer')} open"
    )
    if buffer.written_at is None:
        facts.append("nothing written yet")
    else:
        facts.append(f"last write {max(ledger.now - buffer.written_at, 0):.0f} s ago")
    return ", ".join(facts)


def _held_groups(ledger: Ledger) -> str:
    oldest = list(dict.fromkeys(item.group_id for item in ledger.load(groups.OLDEST_HELD, limit=500)))
    named = [_held_group(ledger, members) for members in ledger.groups(oldest[:_GROUPS_NAMED]).values()]
    return "; ".join(named + ["and more"] * (len(oldest) > _GROUPS_NAMED))


def _held_group(ledger: Ledger, members: list[Item]) -> str:
    live = [item for item in members if item.drop_reason is None] or members
    name = f"group {live[0].tid!r}" if live[0].tid else f"experience {live[0].uid!r}"
    if live[0].hold == Hold.ASSEMBLING:
        return f"{name} has {len({item.rid for item in live})} of {ledger.config.group_size} runs"
    return f"{name} awaits {_count(sum(item.reward_source == Reward.MISSING for item in live), 'reward')}"
