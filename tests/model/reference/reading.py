"""What one poll of `read` must answer."""

from collections import Counter

from tests.model.reference.choosing import Choosing, tokens
from tests.model.reference.consumers import Batch
from tests.model.reference.items import NO_FLOOR, WITHDRAWN
from tests.model.reference.pacing import Plan
from tests.model.reference.rules import Refusal, check, same


def choosing_for(buffer, reader, unit, size, floor, *, since=None, unread_only=False):
    config = buffer.config if reader is buffer.main else {}
    readable = reader.readable(floor, by_group=unit != "items")
    readable = [item for item in readable if not (unread_only and reader.standings[item].uses)]
    rested = buffer.now - config.get("reuse_cooldown", 0)
    resting = [item for item in readable if reader.standings[item].last_used[1] > rested]
    available, mix = [item for item in readable if item not in resting], config.get("mix")
    optional = set(mix) if config.get("when_short") == "borrow" else buffer.finished
    return Choosing(
        reader, unit, size, available, mix, buffer.served, optional, "pace" in config, since, resting
    )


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
        consumer.unit, consumer.size, consumer.version = request.unit, request.size, request.version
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

    def follow_others(self):
        """A read from before the latest restore gets at most what was recorded, and changes nothing."""
        batch = self.consumer.batches.get(self.request.number)
        if batch is None or batch.forgotten or (batch.status == "open" and not batch.takers):
            raise Refusal("invalid_input", "every rank must follow a restore")
        self._expect({"end": "end", "void": "skip"}.get(batch.status, "batch"), "a number names one batch")
        check(set(self._items("items")) <= batch.items.keys(), "a number names one batch")

    def _expect(self, status, rule):
        same(self.reply["status"], status, rule)

    def _items(self, name):
        return [self.buffer.items[entry[0] - 1] for entry in self.reply.get(name, ())]

    def _misfits(self, batch):
        request, count = self.request, len(batch.units())
        if (batch.unit, batch.size) != (request.unit, request.size):
            return True
        if (
            self.reader is self.buffer.main
            and batch.unit != "tokens"
            and request.drop_last
            and count < batch.size
        ):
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
        settled = consumer.takers(batch) - {request.dp_rank}
        if self._misfits(batch):
            consumer.check_may_void(request.number)
            if settled:
                raise Refusal("invalid_input", "the ranks of a job cannot disagree")
            self._expect("unfit", "a batch that does not fit the read is not served")
            return
        if any(item.deleted for item in batch.items):
            # Only a late copy gets here, and nobody hears its answer.
            if self.reply["status"] == "batch" and not request.ahead:
                consumer.hand_over(request)
            return
        may_void = consumer.may_void(request.number)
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

    def _afresh(self):
        buffer, request, main = self.buffer, self.request, self.reader is self.buffer.main
        self.version = (
            Plan(buffer).next_with_room(request.size) if self.pace and request.ahead else request.version
        )
        self.floor, served = self._floor(self.version), self._items("whole")
        below = [item for item in served if item.version < self.floor]
        rule = "a prefetch keeps to the latest read's floor" if request.ahead else "a read keeps to its floor"
        check(not below, rule, f"{below} below {self.floor}")

        choosing = choosing_for(
            *(buffer, self.reader, request.unit, request.size, self.floor),
            since=request.since,
            unread_only=buffer.ended and self.reader.max_uses is None,
        )
        units, full = choosing.choose(served)
        if not served:
            full = choosing.is_sure_to_fill() and not (self.pace and self._may_have_stragglers())
        if full or (units and not main and self._main_reader_needs_more(served)):
            self._record(choosing, units)
        elif not buffer.ended:
            self._wait()
        elif not buffer.slots and buffer.close_groups():
            self._afresh()
        else:
            self._finish(choosing, served)

    def _may_have_stragglers(self):
        return self.pace["stragglers"] == "wait" and Plan(self.buffer).pending()

    def _main_reader_needs_more(self, served):
        buffer, main = self.buffer, self.buffer.main
        if served:
            waits = [buffer.now - max(main.standings[item].since, buffer.full_at) for item in main.held()]
        else:
            waits = [buffer.held_for(main, item)[0] for item in main.held()]
        return (
            any(consumer.waiting for consumer in main.consumers)
            or buffer.is_crowded(len(buffer.slots) * buffer.group_items)
            or max(waits, default=0) >= buffer.config["hold_timeout"] / 2
        )

    def _finish(self, choosing, served):
        request, main = self.request, self.reader is self.buffer.main
        more_to_come = self.reader.held() or self.buffer.slots or choosing.resting
        units, full = choosing.choose(served, last=True)
        if main and not full and request.drop_last:
            units = []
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
        self.consumer.waiting = None
        if not request.ahead:
            self.consumer.batches[request.number] = Batch("end", self.consumer.epoch)

    def _wait(self):
        self._expect("waiting", "a read that cannot be filled waits")
        self.consumer.waiting = (self.consumer.waiting or "prefetch") if self.request.ahead else "read"

    def _record(self, choosing, units):
        buffer, consumer, request, reader = self.buffer, self.consumer, self.request, self.reader
        items = [item for unit in units for item in unit]
        check(self.reply["status"] == "batch", "a read that can be filled is", f"with {items}")
        same(self._items("whole"), items, "a batch has what comes first")
        reader.may_split |= request.unit == "items"
        for unit in units if not reader.may_split else ():
            lost = [one for one in unit[0].group.live if one not in unit and one not in buffer.timed_out]
            check(not lost, "nothing splits a group", f"{unit} came without {lost}")
        if reader.weighted and not (choosing.mix or buffer.ended):
            chances = [round(choosing.chance(unit), 6) for unit in units for _ in unit]
            same([round(entry[9], 6) for entry in self.reply["whole"]], chances, "probabilities are true")

        batch = Batch("open", consumer.epoch, request.unit, request.size, version=self.version)
        for item in items:
            standing, late = reader.standings[item], dict(item.late)
            batch.items[item] = standing.use(buffer.now), standing.resets, late.pop("reward", None), late
        consumer.batches[request.number], consumer.waiting = batch, None
        if choosing.mix:
            buffer.served += Counter(unit[0].source for unit in units if unit[0].source in choosing.mix)
        self._deliver(batch)
