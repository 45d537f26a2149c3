"""The logic behind `Episode` and `Job`: one attempt's turns, and how attempts end."""

import contextlib
import threading
from collections.abc import Coroutine, Iterable, Sequence
from typing import Any

from xxhash import xxh3_128_hexdigest

from rollq.core.errors import InvalidInput, LeaseLost, RollqError
from rollq.core.limits import MAX_REASON_BYTES
from rollq.experiments import journal
from rollq.experiments.deltas import Delta, Outline
from rollq.experiments.journal import Lost, Unstored
from rollq.experiments.link import Link
from rollq.experiments.outcomes import Outcome, experiences_of, figures_of, pack_value, unpack_value
from rollq.experiments.turns import Sample
from rollq.items.experience import Experience
from rollq.producers.encoding import Contents
from rollq.producers.reservations import Leases
from rollq.producers.writer import Writer
from rollq.transport.episodes import AttemptId, without_keys
from rollq.transport.flow_control import Deadline, Default

# Failing that, the attempt fails when its lease runs out.
_PATIENCE_ON_LEAVING = 5.0


class Attempt:
    """Any thread may add to it. Its coroutines run on the clients' thread."""

    def __init__(self, link: Link, identity: AttemptId, group: dict[str, Any] | None) -> None:
        """Without its `group`, it is one that another process was dealt."""
        self.link, self.identity, self.id, self.group = link, identity, str(identity), group
        self.shared = group is None
        """Whether others may have stored turns of it, as a gateway does with its key."""
        self.ended: str | None = None
        self.state: Any = None
        self.stored: list[Delta] = []
        self.unstored = Unstored()
        self._outline = Outline()
        self._lock = threading.Lock()

    @property
    def deltas(self) -> list[Delta]:
        with self._lock:
            return list({one.id: one for one in self.stored + self.unstored.deltas}.values())

    def check_not_finished(self, call: str) -> None:
        if self.ended == "finished":
            raise InvalidInput(f"{call} on the episode {self.id}, which has been finished already")

    def add(self, sample: Sample, versions: list[str | None], oldest: int) -> None:
        self.check_not_finished("add_turn")
        with self._lock:
            delta, marks = self._outline.delta(sample, oldest)
            self._outline.marks.append(marks)
            self.unstored.add(delta, marks, versions)

    def save(self, state: Any) -> Coroutine[Any, Any, bool]:
        self.check_not_finished("save")
        extra = b"" if state is None else journal.check_extra(pack_value(state, "state"), "the state")
        return self._save(extra, state)

    async def _save(self, extra: bytes, state: Any) -> bool:
        with self._lock:
            turns = self.unstored.first(len(self.unstored.deltas))
        try:
            await journal.store(self.link, self.id, turns, extra)
        except Lost:
            return False
        with self._lock:
            self.stored, self.state = self.stored + turns.deltas, state
            # Another thread's save may have stored some of them too.
            done = {one.id for one in turns.deltas}
            self.unstored.forget(sum(one.id in done for one in self.unstored.deltas))
        return True

    async def resume(self) -> None:
        """Take up what an earlier attempt has saved. Raises `Lost`."""
        listing = await self.link.call("turns", {"episode": self.id})
        if listing["status"] != "open":
            raise Lost
        self.stored = await journal.deltas_in(self.link, self.id, listing)
        self._outline = journal.outline_of(listing["marks"])
        if listing["state"] and listing["state"][1]:
            self.state = unpack_value(*await journal.fetch(self.link, self.id, "extra", [listing["state"]]))

    async def seal(self) -> str:
        """Take no more turns from gateways, and get those that they have stored. Returns the status."""
        listing = await self.link.call("turns", {"episode": self.id, "seal": True})
        if listing["status"] == "open":
            self.group, self.stored = listing["group"], await journal.deltas_in(self.link, self.id, listing)
        return str(listing["status"])


class Ender:
    """Finishes and fails attempts."""

    def __init__(self, link: Link, leases: Leases) -> None:
        self._link, self._leases = link, leases
        self._writer = Writer(link.name, link.session, None, "raise", None, verb="finish")

    def finish(self, pairs: Sequence[tuple[Attempt, Outcome]]) -> Coroutine[Any, Any, bool]:
        """The attempts are of one group. Returns whether all of them are stored."""
        for attempt, _ in pairs:
            attempt.check_not_finished("finish")
        return self._finish(pairs)

    async def _finish(self, pairs: Sequence[tuple[Attempt, Outcome]]) -> bool:
        live = [(attempt, outcome) for attempt, outcome in pairs if attempt.ended is None]
        for attempt, _ in live:
            attempt.ended = "finished"
        try:
            count = await self._store_all(live)
        except BaseException:
            # Nothing is lost: the caller may put right what was wrong, and finish again.
            for attempt, _ in live:
                attempt.ended = None
            raise
        for attempt, _ in live:
            self._leases.forget(attempt.id)
        return count == len(pairs)

    async def _store_all(self, pairs: Sequence[tuple[Attempt, Outcome]]) -> int:
        ready: dict[Attempt, list[Experience]] = {}
        empty, count = [], 0
        for attempt, outcome in pairs:
            status = await self._seal(attempt) if attempt.shared else "open"
            count += status == "finished"
            if status == "open" and attempt.group and (deltas := attempt.deltas):
                ready[attempt] = experiences_of(attempt.identity, attempt.group, deltas, outcome)
            elif status == "open":
                empty.append(attempt)
        while ready:
            try:
                await self._store(ready)
                break
            except LeaseLost as error:
                ready = {one: ready[one] for one in ready if one.id not in error.details["episodes"]}
        if empty:
            await self._fail(empty, "it was finished without a turn")
        return count + len(ready)

    @staticmethod
    async def _seal(attempt: Attempt) -> str:
        try:
            return await attempt.seal()
        except Lost:
            # It has ended while its turns were on their way, perhaps by another call that finished it.
            return await attempt.seal()

    async def _store(self, ready: dict[Attempt, list[Experience]]) -> None:
        episodes = [
            {"episode": one.id, **figures_of(branches), **one.unstored.origin}
            for one, branches in ready.items()
        ]
        # It is the same when the call is repeated, from whichever process.
        write_id = xxh3_128_hexdigest(" ".join(one.id for one in ready).encode())
        contents = Contents([branch for branches in ready.values() for branch in branches])
        await self._writer.submit(
            contents, write_id, Default.TIMEOUT, publish=False, header={"episodes": episodes}
        )

    async def fail(
        self, attempts: Iterable[Attempt], reason: object, deadline: Deadline | None = None
    ) -> bool:
        live = [attempt for attempt in attempts if attempt.ended is None]
        for attempt in live:
            attempt.ended = "failed"
            self._leases.forget(attempt.id)
        return bool(live) and await self._fail(live, reason, deadline)

    async def _fail(self, attempts: list[Attempt], reason: object, deadline: Deadline | None = None) -> bool:
        # An agent's error may quote its key, and the reason is shown to operators.
        text = without_keys(str(reason)).replace("\0", " ").encode(errors="replace")
        request = {
            "episodes": [one.id for one in attempts],
            "reason": text[:MAX_REASON_BYTES].decode(errors="ignore"),
        }
        return bool((await self._link.change("fail", request, deadline))["count"])

    async def leave(self, attempts: Iterable[Attempt], error: BaseException | None) -> None:
        """The end of a `with` block. What it raised matters more than a failure to report it."""
        reason = "its block was left unfinished" if error is None else f"{type(error).__name__}: {error}"
        with contextlib.suppress(RollqError):
            await self.fail(attempts, reason, Deadline(_PATIENCE_ON_LEAVING))
