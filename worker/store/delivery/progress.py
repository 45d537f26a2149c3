"""Following where a consumer is: its floor, and the version of the weights that it trains."""

from sqlalchemy import bindparam

from rollq.core.errors import InvalidInput, TooLarge
from rollq.core.limits import MAX_SHARE_ITEMS, MIN_INT
from rollq.worker import messages
from rollq.worker.store.delivery import consumers
from rollq.worker.store.ledger import Ledger
from rollq.worker.store.model.entities import Batch, Consumer
from rollq.worker.store.policies import paced

_FOR_VERSIONS_FROM = Batch.own.where(Batch.c.version >= bindparam("version"))


def check(ledger: Ledger, request: messages.Read) -> None:
    """Refuse at once a read that could only fail later."""
    if ledger.config.pace and (request.unit != "groups" or request.version is None):
        raise InvalidInput(
            f"{ledger.label} has a pace, so a read must ask for groups and give the model_version of the "
            "weights that will train on them, as in read(groups=8, model_version=step)"
        )
    if request.unit == "tokens" and ledger.config.kind == "task":
        raise InvalidInput(f"{ledger.label} holds tasks, which have no tokens; read them by batch_size")
    may_be_short = not request.drop_last or ledger.reader is not None
    if request.unit != "tokens" and not may_be_short:
        check_share(request.size // request.dp_size)


def check_share(count: int) -> None:
    if count > MAX_SHARE_ITEMS:
        raise TooLarge(
            f"one rank's share holds at most {MAX_SHARE_ITEMS} items, not {count}",
            size=count,
            limit=MAX_SHARE_ITEMS,
        )


def floor_of(ledger: Ledger, consumer: Consumer, request: messages.Read, version: int | None) -> int:
    """The floor that selects this read's batch, which will be trained on at `version`."""
    if ledger.config.pace and version is not None:
        floors = [request.floor, paced.floor_at(ledger.config.pace, version)]
    elif request.ahead:
        # Another rank may be a step further, and waiting for this very batch.
        floors = [request.floor, consumer.floor]
    else:
        floors = [consumer.floor if request.floor is None else request.floor]
    return max((floor for floor in floors if floor is not None), default=MIN_INT)


def note(ledger: Ledger, consumer: Consumer, request: messages.Read) -> str | None:
    """Note a real read, unless its rank is behind or it is a late copy. Returns a warning, if any."""
    version = consumer.version if request.version is None else request.version
    if request.number < consumer.read_at or (
        request.number == consumer.read_at and (version or 0) < (consumer.version or 0)
    ):
        return None
    earlier = consumer.version
    consumer.at_end &= request.number == consumer.read_at
    consumer.read_at = request.number
    if ledger.buffer.experiment is None:
        consumer.wanted = request.size
    standing = floor_of(ledger, consumer, request, version), request.unit, version
    if standing == (consumer.floor, consumer.unit, consumer.version):
        return None
    consumer.floor, consumer.unit, consumer.version = standing
    newest, buffer = consumers.review_floors(ledger), ledger.buffer
    if newest is None or newest == buffer.trainer_version:
        return None
    if buffer.trainer_version is not None and newest < buffer.trainer_version:
        # It has gone back without a restore, so what it had read for these versions will not come again.
        for batch in ledger.batches.load(_FOR_VERSIONS_FROM, version=newest):
            if batch.consumer_id != consumer.id or batch.number < request.number:
                batch.version = None
    was, buffer.trainer_version = buffer.trainer_version, newest
    if (rule := ledger.config.pace) is None:
        return None
    ledger.wake()
    if earlier is None or earlier != was or newest < earlier:
        return None
    count = paced.recorded_since(ledger, earlier).get(earlier, 0)
    if count < rule.groups_per_version or newest > earlier + 1:
        return off_pace(ledger, *((earlier, count) if count < rule.groups_per_version else (earlier + 1, 0)))
    return None


def off_pace(ledger: Ledger, version: int, count: int) -> str:
    assert ledger.config.pace is not None
    planned = ledger.config.pace.groups_per_version
    effect = "explorers are held back too much" if count > planned else "rollouts can go stale"
    return (
        f"the trainer reads {count} groups of {ledger.label} for version {version}, "
        f"but its pace has groups_per_version={planned}, so {effect}"
    )
