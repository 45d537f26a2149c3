"""What one poll of `read` must answer."""

from collections import Counter

from tests.model.reference.choosing import Choosing, tokens
from tests.model.reference.consumers import Batch
from tests.model.reference.items import NO_FLOOR, WITHDRAWN
from tests.model.reference.pacing import Plan
from tests.model.reference.rules import Refusal, check, same


class Poll:
    def __init__(self, buffer, consumer, request, reply):
        self.buffer, self.consumer, self.request, self.reply = buffer, consumer, request, reply
        self.reader = consumer.reader
        self.pace = buffer.config.get("pace") if self.reader is buffer.main else None

    def _floor(self, version):
        """A read's own. A prefetch may be choosing the batch for a rank that waits with a higher one."""
        own = NO_FLOOR if self.request.floor is None else self.request.floor
        if self.pace:
            return max(own, version - self.pace["max_staleness"])
        return max(own, self.consumer.floor) if self.request.ahead or self.request.floor is None else own

    def arrive(self):
        """Only a real read that is not behind moves the consumer's floor and the trainer's version."""
        consumer, request, buffer = self.consumer, self.request, self.buffer
        if request.ahead or (request.number, request.version or 0) < (
            consumer.read_at,
            consumer.version or 0,
        ):
            return
        consumer.read_at, consumer.floor = request.number, self._floor(request.version)
        consumer.unit, consumer.version = request.unit, request.version
        self.reader.review_floors()
        if self.pace:
            buffer.move_trainer(request.version, consumer, request.number)

    def answer(self):
        if self.request.number < self.consumer.next:
            self._again(self.consumer.batches[self.request.number])
        elif self.consumer.active:
            self._afresh()
        else:
            self._expect("waiting", "a poll that outlives its consumer takes nothing")

    def _expect(self, status, rule):
        same(self.reply["status"], status, rule)

    def _items(self, name):
        return [self.buffer.items[entry[0] - 1] for entry in self.reply.get(name, ())]

    def _misfits(self, batch):
        request, count = self.request, len(batch.units())
        if (batch.unit, batch.size) != (request.unit, request.size):
            return True
        must_be_even = self.reader is self.buffer.main and batch.unit != "tokens"
        if must_be_even and count < request.size and (request.drop_last or count % request.dp_size):
            return True
        floor = self._floor(request.version) if self.pace and not request.ahead else request.floor
        return floor is not None and any(item.version < floor for item in batch.items)

    def _again(self, batch):
        consumer, request = self.consumer, self.request
        if batch.status == "end":
            self._expect("end", "every rank meets the end at the same number")
            return
        if batch.forgotten and any(
            one.forgotten and one.status == "acknowledged" and number >= request.number
            for number, one in consumer.batches.items()
        ):
            raise Refusal("invalid_input", "a batch that retention has deleted is not passed over in silence")
        if batch.status == "void":
            self._expect("skip", "a void number is never used again")
            return
        others = {rank for rank, size in batch.takers if size == request.dp_size} - {request.dp_rank}
        settled = others and batch.life == consumer.life
        if self._misfits(batch):
            consumer.check_may_void(request.number)
            if settled and consumer.launch:
                raise Refusal("invalid_input", "the ranks of a launch cannot disagree")
            self._expect("unfit", "a batch that does not fit the read is not served")
            return
        if any(item.deleted for item in batch.items):
            # Only a late copy gets here, and nobody hears its answer.
            if self.reply["status"] == "batch" and not request.ahead:
                consumer.hand_over(request)
            return
        may_void = batch.status == "open" or request.number in consumer.rewound
        if may_void and not settled and any(item.dropped in WITHDRAWN for item in batch.items):
            self._expect("unfit", "a batch with a discarded item is not served")
            return
        self._expect("batch", "a number names one batch")
        self._deliver(batch)

    def _deliver(self, batch):
        share = self._items("items")
        batch.check_share(share, self.request)
        for item, entry in zip(share, self.reply["items"], strict=True):
            late = {name: size for name, _, size in entry[10]} if len(entry) > 10 else {}
            got = entry[3], entry[6], entry[5], late
            same(
                got,
                batch.items[item],
                "an item comes with the uses and late fields that it was selected with",
            )
        if "tokens" in self.reply:
            same(self.reply["tokens"], tokens(batch.items), "total_tokens counts all ranks")
        if not self.request.ahead:
            planned = batch.version
            self.consumer.hand_over(self.request)
            self.buffer.on_pace &= batch.version == planned

    def _choosing(self):
        buffer, reader, request = self.buffer, self.reader, self.request
        main = reader is buffer.main
        available = reader.readable(self.floor, by_group=request.unit != "items")
        if buffer.ended and reader.max_uses is None:
            available = [item for item in available if not reader.standings[item].uses]
        rested = buffer.now - buffer.config.get("reuse_cooldown", 0) * main
        self.resting = [item for item in available if reader.standings[item].last_used[1] > rested]
        mix = buffer.config.get("mix") if main else None
        served = Plan(buffer).served_before(self.version) if mix and self.pace else buffer.served
        available = [item for item in available if item not in self.resting]
        return Choosing(
            reader, request.unit, request.size, available, mix, served, bool(self.pace), request.since
        )

    def _afresh(self):
        buffer, request, main = self.buffer, self.request, self.reader is self.buffer.main
        self.version = Plan(buffer).next_with_room() if self.pace and request.ahead else request.version
        self.floor, served = self._floor(self.version), self._items("whole")
        below = [item for item in served if item.version < self.floor]
        rule = "a prefetch keeps to the latest read's floor" if request.ahead else "a read keeps to its floor"
        check(not below, rule, f"{below} below {self.floor}")

        choosing = self._choosing()
        units, full = choosing.choose(served, borrow=buffer.config.get("when_short") == "borrow")
        # Suspended members come with their groups, but a read need not count on their tokens.
        if request.unit == "tokens" and not served:
            full &= tokens(choosing.available + self.resting) >= request.size
        hurried = not main and self._main_reader_needs_more()
        waits = self.pace and self.pace["stragglers"] == "wait"
        if (full or (hurried and units)) and not (
            waits and Plan(buffer).leaves_stragglers(self.version, request.size)
        ):
            self._record(choosing, units)
        elif not buffer.ended:
            self._wait()
        elif not buffer.slots and buffer.close_groups():
            self._afresh()
        else:
            self._finish(choosing, served)

    def _main_reader_needs_more(self):
        buffer = self.buffer
        urgent = any(
            buffer.held_for(item) >= buffer.config["hold_timeout"] / 2 for item in buffer.main.held()
        )
        return buffer.read_is_waiting or buffer.is_crowded or urgent

    def _finish(self, choosing, served):
        request, main = self.request, self.reader is self.buffer.main
        more_to_come = self.reader.held() or self.buffer.slots or self.resting
        units, full = choosing.choose(served, borrow=True, last=True)
        if main and not full:
            spare = 0 if request.unit == "tokens" else len(units) % request.dp_size
            units = [] if request.drop_last else units[: len(units) - spare]
        if units and not (main and more_to_come):
            self._record(choosing, units)
            return
        holders = [one for one in self.reader.consumers if one.name is None and one.numbers("open")]
        # Two that each hold a batch must not wait for each other, so a holder may go either way.
        excused = self.consumer in holders and self.reply["status"] == "end"
        if more_to_come or (set(holders) - {self.consumer} and not excused):
            self._wait()
            return
        self._expect("end", "the stream ends once nothing more can come")
        self.consumer.waiting = False
        if not request.ahead:
            self.consumer.batches[request.number] = Batch("end", self.consumer.life)

    def _wait(self):
        self._expect("waiting", "a read that cannot be filled waits")
        self.consumer.waiting = True

    def _record(self, choosing, units):
        buffer, consumer, request, reader = self.buffer, self.consumer, self.request, self.reader
        items = [item for unit in units for item in unit]
        check(self.reply["status"] == "batch", "a read that can be filled is", f"with {items}")
        same(self._items("whole"), items, "a batch has what comes first")
        reader.may_split |= request.unit == "items"
        for unit in units if not reader.may_split else ():
            # A new reader begins with what is stored, and retention may have taken what was read singly.
            members = [
                one for one in unit[0].group.live if one in reader.standings or not buffer.main.may_split
            ]
            lost = [one for one in members if one not in unit and one not in buffer.timed_out]
            check(not lost, "nothing splits a group", f"{unit} came without {lost}")
        if reader.weighted and not (choosing.mix or buffer.ended):
            chances = [round(choosing.chance(unit), 6) for unit in units for _ in unit]
            same([round(entry[9], 6) for entry in self.reply["whole"]], chances, "probabilities are true")

        batch = Batch("open", consumer.life, request.unit, request.size, version=self.version)
        for item in items:
            standing, late = reader.standings[item], dict(item.late)
            batch.items[item] = standing.use(buffer.now), standing.resets, late.pop("reward", None), late
        consumer.batches[request.number], consumer.waiting = batch, False
        if choosing.mix:
            buffer.served += Counter(unit[0].source for unit in units if unit[0].source in choosing.mix)
        self._deliver(batch)
