"""The verbs of consumers."""

from collections import Counter
from types import SimpleNamespace

from tests.model.reference.consumers import Consumer
from tests.model.reference.items import Reader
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
        if request.name and self._is_first(request.request_id):
            self._enter(consumer, request)
            same(reply["epoch"], consumer.epoch, "each start has an epoch of its own")
        self._renew(consumer)
        waiting = [number for number in reply["unacknowledged"] if number not in consumer.numbers("end")]
        got = reply["consumer"], reply["next"], waiting
        same(got, (consumer.id, consumer.next, consumer.numbers("open")), "a name keeps its place")

    def _add_reader(self, name, requires, order, max_uses, start, retains, sources):
        reader = self.readers[name] = Reader(name, order, max_uses, set(requires), retains, sources=sources)
        known = [item for item in self.stored() if start == "oldest" and item.group.assembled]
        for group in dict.fromkeys(item.group for item in known):
            reader.take_in(group, self.now)
        self._review(known)

    def _enter(self, consumer, request):
        launch, rank = request.launch, request.dp_rank
        again = rank in consumer.joined and (launch is None or consumer.left == consumer.joined)
        if launch != consumer.launch:
            if launch is None and consumer.active and consumer.lease_until > self.now:
                raise Refusal("fenced", "a process without a token is refused while a launch lives")
            if launch in self._launches and consumer.epoch:
                raise Refusal("fenced", "an earlier launch changes nothing")
            self._launches |= {launch} - {None}
        if again or (launch, request.dp_size) != (consumer.launch, consumer.ranks):
            consumer.begin_epoch(consumer.epoch + 1, min([consumer.next, *consumer.numbers("open")]))
            consumer.launch, consumer.started, consumer.ranks = launch, consumer.epoch, request.dp_size
            consumer.joined, consumer.left = set(), set()
        consumer.joined.add(rank)
        consumer.left.discard(rank)

    def _find(self, request):
        consumers = self.readers[request.reader].consumers if request.reader in self.readers else ()
        return next((one for one in consumers if one.id == request.consumer), None)

    def _speaker(self, request):
        if (consumer := self._find(request)) is None:
            raise Refusal("lease_lost", "a consumer that is gone is told so")
        if consumer.launch != request.launch or request.epoch < consumer.started:
            raise Refusal("fenced", "an earlier start changes nothing")
        return consumer

    def _check_setter(self, request):
        setter = SimpleNamespace(**request.setter) if hasattr(request, "setter") else request
        if self._find(setter):
            self._speaker(setter)

    def _renew(self, consumer):
        consumer.lease_until = self.now + LEASE
        if not consumer.active:
            consumer.active = True
            consumer.reader.review_floors()

    def _void(self, consumer, number, *, failed=False):
        batch = consumer.batches[number]
        if consumer.reader is self.main and batch.is_live:
            self.served -= Counter(unit.source for unit in batch.units())
            # Under a pace, later batches must not come before the groups that go back.
            for later in range(consumer.next - 1, number, -1) if "pace" in self.config else ():
                if not (consumer.takers(consumer.batches[later]) or consumer.batches[later].forgotten):
                    self._void(consumer, later)
        consumer.void(number, failed=failed, max_attempts=self.config.get("max_attempts"))

    def _settle(self, request, _):
        consumer = self._speaker(request)
        if request.epoch == consumer.epoch:
            for number in sorted({*request.nack, *request.void}, reverse=True):
                if not consumer.batches[number].forgotten:
                    consumer.check_may_void(number)
                    self._void(consumer, number, failed=number in request.nack)
            for number in request.ack:
                consumer.acknowledge(number, request)
        self._renew(consumer)
        return consumer

    def _read(self, request, reply):
        consumer = self._speaker(request) if request.resumed else self._settle(request, reply)
        poll = Poll(self, consumer, request, reply)
        if request.epoch < consumer.epoch:
            poll.follow_others()
            return
        if not request.resumed:
            poll.arrive()
        poll.answer()

    def _give_up(self, request, reply):
        self._settle(request, reply).waiting = None

    def _checkpoint(self, request, reply):
        consumer, number = self._settle(request, reply), request.number
        since = [consumer.batches[at] for at in range(number, consumer.next)]
        if any(item.deleted for batch in since if batch.status == "acknowledged" for item in batch.items):
            raise Refusal("invalid_input", "a place whose items are gone cannot be gone back to")
        kept = [*(one for one in consumer.checkpoints if one != number), number]
        consumer.checkpoints = kept[-request.keep :]
        if not (request.restore and self._is_first(request.request_id)):
            return
        epoch = consumer.started + request.restores
        same(reply["epoch"], epoch, "each rank's n-th restore belongs to one epoch")
        if epoch > consumer.epoch:
            for earlier in range(1, number):
                consumer.acknowledge(earlier)
            consumer.begin_epoch(epoch, number)
            first = next((batch for batch in since if batch.is_live), None)
            if first and first.version is not None:
                self.on_pace &= first.version <= self.trainer_version + 1
                consumer.version = self.trainer_version = first.version

    def _leave(self, request, reply):
        consumer = self._settle(request, reply)
        consumer.left.add(request.dp_rank)
        if consumer.left >= consumer.joined:
            self._end_lease(consumer, died=False)

    def _end_lease(self, consumer, *, died, forget=False):
        consumer.active, consumer.waiting = False, None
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
