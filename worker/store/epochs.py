"""Which start of a job may speak for a named consumer.

The consumer has an *epoch*, which every request carries. A start of the job raises it, and so does a restore.
A request from before the latest start is fenced. One from before a later restore comes from a rank that has
yet to follow the others back, or is a late copy, and changes nothing.

Each rank has a *seat*, by which a start without a launch is told from a rank that joins the running one.
"""

from xxhash import xxh3_128_hexdigest

from rollq.core.errors import Fenced, InvalidInput, LeaseLost, UnknownBuffer
from rollq.worker import messages
from rollq.worker.store.ledger import Ledger, Memo
from rollq.worker.store.model.entities import Consumer

FREE, PRESENT, LEFT = "-", "p", "l"


def _fenced(ledger: Ledger, consumer: Consumer, launch: str | None) -> Fenced:
    hint = ". Processes that share one rank, as under tensor parallelism, need a launch: see new_launch"
    return Fenced(
        f"a later start of the job has taken over the consumer {consumer.name!r} of {ledger.label}. "
        f"This call changed nothing, and this process should stop{hint if launch is None else ''}"
    )


def _check(ledger: Ledger, consumer: Consumer, speaker: messages.Speaker) -> None:
    if consumer.launch != speaker.launch or (speaker.epoch is not None and speaker.epoch < consumer.started):
        raise _fenced(ledger, consumer, speaker.launch)


def consumer_of(ledger: Ledger, request: messages.Settle) -> Consumer:
    """The consumer that a request speaks for, if it may."""
    consumer = ledger.consumers.get(request.consumer)
    if consumer is None or consumer.dropped:
        raise LeaseLost(
            f"{ledger.config.name!r} no longer knows this consumer: its lease expired, or it was dropped. "
            "Its unacknowledged batches went back to the buffer; read again to start afresh"
        )
    _check(ledger, consumer, request)
    return consumer


def is_behind(consumer: Consumer, speaker: messages.Speaker) -> bool:
    return speaker.epoch is not None and speaker.epoch < consumer.epoch


def check_setter(main: Ledger, setter: messages.Setter) -> Ledger | None:
    """Raise unless this client may change items, and return its reader. It needs no lease for that."""
    if setter.buffer_id not in (None, main.buffer.id):
        raise UnknownBuffer(f"the {main.label} that these items were read from has been deleted")
    ledger = main.find_reader(setter.reader)
    consumer = ledger.consumers.get(setter.consumer) if ledger and setter.consumer else None
    if ledger and consumer and not consumer.dropped:
        _check(ledger, consumer, setter)
    return ledger


def is_new_start(ledger: Ledger, consumer: Consumer, request: messages.Join) -> bool:
    """Whether a rank that joins begins a start. If so, its launch has the name from now on."""
    if request.launch != consumer.launch:
        _take_over(ledger, consumer, request.launch)
        return True
    if request.launch is None:
        return len(consumer.seats) != request.dp_size or consumer.seats[request.dp_rank] != FREE
    return not joins_running_start(consumer, request)


def joins_running_start(consumer: Consumer, request: messages.Join) -> bool:
    """For a rank with a launch, the opposite of `is_new_start`. This changes nothing."""
    seats = consumer.seats
    if request.launch != consumer.launch or len(seats) != request.dp_size:
        return False
    return seats[request.dp_rank] != LEFT or PRESENT in seats


def _take_over(ledger: Ledger, consumer: Consumer, launch: str | None) -> None:
    if launch is None and consumer.active and consumer.lease_until > ledger.now:
        raise Fenced(
            f"the consumer {consumer.name!r} of {ledger.label} belongs to a launch that is running. "
            "To take it over, pass launch=rollq.new_launch(); "
            f"or wait {consumer.lease_until - ledger.now:.0f} s for its lease"
        )
    if launch is not None:
        key = Memo.LAUNCH.of(xxh3_128_hexdigest(f"{ledger.buffer.name}\0{consumer.name}\0{launch}".encode()))
        if consumer.epoch and ledger.recall([key]):
            raise _fenced(ledger, consumer, launch)
        ledger.remember({key: None}, for_good=True)
    consumer.launch = launch


def seat(consumer: Consumer, rank: int, state: str) -> None:
    consumer.seats = consumer.seats[:rank] + state + consumer.seats[rank + 1 :]


def epoch_of_restore(ledger: Ledger, consumer: Consumer, request: messages.Checkpoint) -> int:
    """Each rank's n-th restore since the start belongs to one epoch, which begins at one batch."""
    again = consumer.epoch > consumer.started and request.number == consumer.first
    if request.restores is None:
        return consumer.epoch + (not again or request.dp_size == 1)
    epoch = consumer.started + request.restores
    if epoch != consumer.epoch or again:
        return epoch
    if request.dp_size > 1:
        raise InvalidInput(
            f"another rank has gone back to batch {consumer.first} of {ledger.label}, and this one to "
            f"{request.number}. All ranks must load the same state"
        )
    # Another object of the same launch, whose count began anew.
    consumer.started += 1
    return epoch + 1
