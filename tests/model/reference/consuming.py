"""The verbs of consumers."""

from collections import Counter
from types import SimpleNamespace

from tests.model.reference.consumers import Consumer, with_rank
from tests.model.reference.items import Reader, Standing
from tests.model.reference.reading import Poll
from tests.model.reference.rules import LEASE, Refusal, same


class Consuming:
    def _join(self, request, reply):
        if request.reader not in self.readers:
            self._add_reader(**request.reader_config)
        reader = self.readers[request.reader]
        consumer = next((one for one in reader.consumers if request.name and one.name == request.name), None)
        if consumer is None:
            reader.consumers.append(consumer := Consumer(reply["consumer"], request.name, reader))
        if request.launch != consumer.launch:
            self._take_over(consumer, request.launch)
        if request.dp_size == 1 or self._is_first(request.request_id):
            joined = with_rank(consumer.joined, request)
            if len(joined) == 1 or joined == consumer.joined:
                consumer.begin_life()
                joined, consumer.left, consumer.restored = with_rank((), request), set(), set()
            consumer.joined = joined
        self._renew(consumer)
        waiting = [number for number in reply["unacknowledged"] if number not in consumer.numbers("end")]
        got = reply["consumer"], reply["next"], waiting
        same(got, (consumer.id, consumer.next, consumer.numbers("open")), "a name keeps its place")

    def _add_reader(self, name, requires, order, max_uses, start, retains):
        reader = self.readers[name] = Reader(name, order, max_uses, set(requires), retains)
        known = [i for i in self.stored() if start == "oldest" and i.group.assembled and i in i.group.members]
        reader.standings = {item: Standing() for item in known}
        self._review(known)

    def _take_over(self, consumer, launch):
        if launch is None and consumer.active and consumer.lease_until > self.now:
            raise Refusal("fenced", "a process without a token is refused while a launch lives")
        launched = self._launches.setdefault(launch or object(), len(self._launches) + 1)
        if launched < consumer.launched:
            raise Refusal("fenced", "an earlier launch changes nothing")
        consumer.launch, consumer.launched, consumer.joined = launch, launched, set()
        consumer.rewound, consumer.waiting = range(0), False

    def _find(self, request):
        consumers = self.readers[request.reader].consumers if request.reader in self.readers else ()
        return next((one for one in consumers if one.id == request.consumer), None)

    def _speaker(self, request):
        if (consumer := self._find(request)) is None:
            raise Refusal("lease_lost", "a consumer that is gone is told so")
        if consumer.launch != request.launch:
            raise Refusal("fenced", "an earlier launch changes nothing")
        return consumer

    def _check_setter(self, request):
        setter = SimpleNamespace(**request.setter) if hasattr(request, "setter") else request
        if self._find(setter):
            self._speaker(setter)

    def _renew(self, consumer):
        consumer.lease_until = self.now + LEASE
        if not consumer.active:
            consumer.active, consumer.left = True, set()
            consumer.reader.review_floors()

    def _void(self, consumer, number, *, failed=False):
        batch = consumer.batches[number]
        if consumer.reader is self.main and batch.status in ("open", "acknowledged"):
            self.served -= Counter(unit.source for unit in batch.units())
            self.on_pace = False
        consumer.void(number, failed=failed, max_attempts=self.config.get("max_attempts"))

    def _settle(self, request, reply):
        consumer = self._speaker(request)
        for number in sorted({*request.nack, *request.void}, reverse=True):
            batch = consumer.batches[number]
            if batch.forgotten or batch.status == "void":
                continue
            consumer.check_may_void(number)
            consumer.voids += bool(number in request.void and batch.takers)
            if consumer.voids > 2 and reply.get("error") == "fenced":
                raise Refusal("fenced", "jobs that keep voiding each other's batches may be stopped")
            self._void(consumer, number, failed=number in request.nack)
        for number in request.ack:
            consumer.acknowledge(number, request)
        self._renew(consumer)
        return consumer

    def _read(self, request, reply):
        consumer = self._speaker(request) if request.resumed else self._settle(request, reply)
        poll = Poll(self, consumer, request, reply)
        if not request.resumed:
            poll.arrive()
        poll.answer()

    def _give_up(self, request, reply):
        self._settle(request, reply).waiting = False

    def _checkpoint(self, request, reply):
        consumer, number = self._settle(request, reply), request.number
        since = [consumer.batches[at] for at in range(number, consumer.next)]
        if any(item.deleted for batch in since if batch.status == "acknowledged" for item in batch.items):
            raise Refusal("invalid_input", "a place whose items are gone cannot be gone back to")
        kept = [*(one for one in consumer.checkpoints if one != number), number]
        consumer.checkpoints = kept[-request.keep :]
        if not (request.restore and self._is_first(request.request_id)):
            return
        for earlier in range(1, number):
            consumer.acknowledge(earlier)
        restored = with_rank(consumer.restored, request)
        # A rank that follows the others back joins their restore.
        if len(restored) == 1 or restored == consumer.restored or number != consumer.rewound.start:
            consumer.begin_life()
            restored, consumer.rewound = with_rank((), request), range(number, consumer.next)
            first = next((batch for batch in since if batch.items and batch.status != "void"), None)
            if first and first.version is not None:
                self.on_pace &= first.version <= self.trainer_version + 1
                consumer.version = self.trainer_version = first.version
        consumer.restored = restored

    def _leave(self, request, reply):
        consumer = self._settle(request, reply)
        consumer.left = with_rank(consumer.left, request)
        if all(rank in consumer.left for rank in consumer.joined if rank[1] == request.dp_size):
            self._end_lease(consumer, died=False)

    def _end_lease(self, consumer, *, died, forget=False):
        consumer.active = consumer.waiting = False
        if consumer.name is None or forget:
            for number in reversed(consumer.numbers("open")):
                # A batch that it had only prefetched cannot be what it died of.
                self._void(consumer, number, failed=died and bool(consumer.batches[number].takers))
            consumer.reader.consumers.remove(consumer)
        consumer.reader.review_floors()

    def _replay(self, request, reply):
        consumer = next(
            (one for one in self.readers[request.reader].consumers if one.name == request.name), None
        )
        if consumer is None:
            raise Refusal("invalid_input", "there is no replay of an unknown name")
        batches = [consumer.batches[at] for at in consumer.numbers("acknowledged") if at >= request.number]
        if any(batch.forgotten for batch in batches):
            raise Refusal("invalid_input", "a replay has no silent gaps")
        expected = [item.position for batch in batches[:1] for item in batch.items]
        got = [entry[0] for entry in reply["items"]] if reply["status"] == "batch" else []
        same(got, expected, "a replay gives the batches that were trained on")
