"""One line for each buffer: whatever arrives during one commit shares the next, and its ledger.

An operation that has to wait stands in a queue with those that wait for the same. The transaction that
changes something also tries the first of each queue, and the next for as long as they get what they wait for.
So waiting costs no database work of its own, and a change wakes only as many as it can serve.
"""

import asyncio
import bisect
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter
from typing import Any

from rollq.core.errors import RollqError
from rollq.core.limits import MIB
from rollq.worker.store import readers
from rollq.worker.store.db.base import Database
from rollq.worker.store.db.statements import Transaction
from rollq.worker.store.experiments import course
from rollq.worker.store.ingest import writes
from rollq.worker.store.ingest.staging import Part
from rollq.worker.store.ledger import UNTOUCHED, Awaited, Ledger, Waiting, unknown_buffer

Operation = Callable[[Ledger], Any]

# Bounds on one transaction, so that nothing waits long behind it.
_MOST_JOBS, _MOST_ROWS = 256, 20_000
# Fewer bytes than this take less time to store than a transaction takes to begin and end.
_WORTH_A_COMMIT = MIB // 4
_OVERTAKE_AFTER = 2.0
# Word of another worker's change can get lost. So a queue that is in use looks for itself this often.
_LOOK_AGAIN_AFTER = 3.0


@dataclass(eq=False)
class Job:
    operation: Operation | None = None
    parts: Sequence[Part] = ()
    """Of writes, in place of an operation."""
    on_arrival: Operation | None = None
    """What its first attempt does instead, if that is more."""
    queue: Hashable = None
    """The same for jobs of which the second need not be tried while the first has to wait."""
    awaits: Awaited = Awaited.NOTHING
    since: float = field(default_factory=time.monotonic)
    until: float = 0.0
    arrived: bool = False
    """Whether an attempt at it has been committed."""
    stood_at: float | None = None
    progress_at: float | None = None
    """When what it waits for last came closer."""
    future: "asyncio.Future[Any]" = field(default_factory=lambda: asyncio.get_running_loop().create_future())

    @property
    def size(self) -> int:
        return sum([part.size for part in self.parts])

    def finish(self, outcome: Any) -> None:
        if not self.future.done():
            (self.future.set_exception if isinstance(outcome, Exception) else self.future.set_result)(outcome)


@dataclass(eq=False)
class _Queue:
    awaits: Awaited
    answer: Waiting
    """What its first job was last told."""
    jobs: list[Job] = field(default_factory=list)
    due: bool = False
    looked_at: float = 0.0
    progress_at: float | None = None
    timer: asyncio.TimerHandle | None = None


class _Spoiled(RollqError):
    """An operation was refused after it had changed something, so the transaction cannot be committed."""

    def __init__(self, job: Job, error: RollqError) -> None:
        super().__init__(error.message)
        self.job, self.error = job, error


class _Turn:
    """The work of one transaction. It may run twice, and on another thread, so it only takes notes."""

    def __init__(self, name: str, jobs: Sequence[Job], queues: dict[Hashable, _Queue]) -> None:
        self._name, self.jobs = name, jobs
        self._standing = {key: (list(queue.jobs), queue.due) for key, queue in queues.items()}
        self.waiters = {job for waiting, _ in self._standing.values() for job in waiting}

    def run(self, transaction: Transaction) -> None:
        self.outcomes: dict[Job, Any] = {}
        self.woken = Awaited.NOTHING
        self._queues = {key: list(waiting) for key, (waiting, _) in self._standing.items()}
        self._due = {key for key, (_, due) in self._standing.items() if due}
        parts = [part for job in self.jobs for part in job.parts]
        large = sum([part.size for part in parts]) >= _WORTH_A_COMMIT
        ledger, screened = writes.open_with(transaction, self._name, parts, large=large)
        items, size = ledger.buffer.written, ledger.buffer.bytes_written
        if parts:
            outcomes = iter(writes.commit(ledger, screened))
            self.outcomes = {job: list(islice(outcomes, len(job.parts))) for job in self.jobs if job.parts}
            self._after_change(ledger)
        for job in self.jobs:
            if job.operation is not None:
                # Those who were there first get what a change has freed.
                self._serve_queues(ledger)
                if self._attempt(ledger, job):
                    bisect.insort(self._queues.setdefault(job.queue, []), job, key=attrgetter("since"))
        self._serve_queues(ledger)
        ledger.save()
        self.written = ledger.buffer.written - items, ledger.buffer.bytes_written - size

    def _serve_queues(self, ledger: Ledger) -> None:
        while self._due and (due := [key for key in self._due if self._queues[key]]):
            key = min(due, key=lambda key: self._queues[key][0].since)
            waiting = self._queues[key]
            if self._attempt(ledger, waiting[0]):
                self._due.discard(key)
            else:
                del waiting[0]

    def _attempt(self, ledger: Ledger, job: Job) -> bool:
        """Returns whether the job is to stand in its queue."""
        operation = job.operation if job.arrived or job in self.outcomes else job.on_arrival or job.operation
        assert operation is not None
        ledger.forget_groups()
        mark = ledger.mark() if self.outcomes else UNTOUCHED
        try:
            if ledger.buffer.name is None:
                raise unknown_buffer(self._name)
            outcome = operation(ledger)
        except RollqError as error:
            if ledger.mark() != mark:
                raise _Spoiled(job, error) from None
            outcome = error
        self.outcomes[job] = outcome
        self._after_change(ledger)
        return isinstance(outcome, Waiting) and outcome.retry_in != 0 and bool(job.until)

    def _after_change(self, ledger: Ledger) -> None:
        course.follow(ledger)
        readers.follow(ledger)
        if woken := ledger.woken:
            self._due |= {
                key for key, waiting in self._queues.items() if waiting and waiting[0].awaits & woken
            }
            self.woken, ledger.woken = self.woken | woken, Awaited.NOTHING


class Line:
    def __init__(self, name: str, database: Database, on_commit: Callable[[Awaited, int, int], None]) -> None:
        """`on_commit` is told whom a commit has woken, and how many items and bytes it has stored."""
        self._name, self._database, self._on_commit = name, database, on_commit
        self._jobs: list[Job] = []
        self._deferred: list[Job] = []
        self._queues: dict[Hashable, _Queue] = {}
        self._lent: set[Job] | None = None
        """The waiting jobs that a turn has with it. Only that turn can say what becomes of them."""
        self._signals = 0
        self._blocking: set[asyncio.Task[None]] = set()
        self._turns: set[asyncio.Task[None]] = set()
        self._closing = False

    @property
    def idle(self) -> bool:
        return not (self._jobs or self._deferred or self._queues or self._turns)

    def crowd(self, awaits: Awaited) -> int:
        return sum(len(queue.jobs) for queue in self._queues.values() if queue.awaits == awaits)

    async def submit(self, job: Job, *, may_skip_look: bool = False) -> Any:
        """The job's result once that is on disk, or else `Waiting` at its time.

        With `may_skip_look`, it joins a queue that is already there without an attempt of its own.
        """
        if may_skip_look and (queue := self._queues.get(job.queue)) and job.until > time.monotonic():
            self._stand(queue, job)
            queue.due |= time.monotonic() > queue.looked_at + _LOOK_AGAIN_AFTER
        else:
            self._jobs.append(job)
        self._advance()
        timer = self._later(job.until - time.monotonic(), self._send_home, job) if job.until else None
        try:
            return await job.future
        finally:
            if timer is not None:
                timer.cancel()
                self._leave(job)

    def defer(self, operation: Operation, within: float) -> None:
        """Have a change that nobody waits for join the next commit, or make one `within` so many seconds."""
        self._deferred.append(job := Job(operation))
        job.future.cancel()
        self._later(within, self._hurry, job)

    def _hurry(self, job: Job) -> None:
        if job in self._deferred:
            self._jobs, self._deferred = self._deferred + self._jobs, []
            self._advance()

    def signal(self, woken: Awaited) -> None:
        """Something has changed in a transaction that did not have the queues with it."""
        self._signals += 1
        for queue in self._queues.values():
            queue.due |= bool(queue.awaits & woken)
        self._advance()

    def close(self) -> None:
        """Send every waiting request home, so that its client asks another worker."""
        self._closing = True
        for job in [job for queue in self._queues.values() for job in queue.jobs]:
            self._send_home(job)

    def abandon(self) -> set[asyncio.Task[None]]:
        """Start nothing more. Returns the turns that are under way."""
        self._jobs, self._deferred, self._queues = [], [], {}
        return self._turns

    @staticmethod
    def _later(delay: float, callback: Callable[..., None], *arguments: Any) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(delay, callback, *arguments)

    def _stand(self, queue: _Queue, job: Job) -> None:
        if job not in queue.jobs:
            bisect.insort(queue.jobs, job, key=attrgetter("since"))
            job.stood_at = time.monotonic()
        if self._closing or job.until <= time.monotonic() or job.future.done():
            self._send_home(job)

    def _send_home(self, job: Job) -> None:
        job.until = min(job.until, time.monotonic())
        if (queue := self._queues.get(job.queue)) and job in queue.jobs and job not in (self._lent or ()):
            job.progress_at = queue.progress_at
            job.finish(queue.answer)
            self._leave(job)

    def _leave(self, job: Job) -> None:
        if (queue := self._queues.get(job.queue)) and job in queue.jobs:
            queue.jobs.remove(job)
            if not queue.jobs:
                del self._queues[job.queue]

    def _advance(self) -> None:
        while self._jobs or (self._lent is None and any(queue.due for queue in self._queues.values())):
            # Small writes gain most from sharing a commit, and large ones from not waiting for it.
            large = self._blocking and sum([job.size for job in self._jobs]) >= _WORTH_A_COMMIT
            if len(self._blocking) >= (self._database.writers if large else 1):
                return
            self._start(self._take(), with_queues=self._lent is None)

    def _take(self) -> list[Job]:
        size = rows = count = 0
        for job in self._jobs[:_MOST_JOBS]:
            if size >= self._database.commit_bytes or rows >= _MOST_ROWS:
                break
            size, rows, count = size + job.size, rows + sum([len(part.rows) for part in job.parts]), count + 1
        taken, self._jobs, self._deferred = self._deferred + self._jobs[:count], self._jobs[count:], []
        return taken

    def _start(self, jobs: list[Job], *, with_queues: bool) -> None:
        turn = _Turn(self._name, jobs, self._queues if with_queues else {})
        if with_queues:
            self._lent = turn.waiters
            for queue in self._queues.values():
                queue.due = False
        task = asyncio.create_task(self._run(turn, self._signals, with_queues=with_queues))
        self._blocking.add(task)
        self._turns.add(task)

        def make_way(_: object = None) -> None:
            timer.cancel()
            self._take_back(turn)
            self._send_overdue_home(turn)
            self._blocking.discard(task)
            self._advance()

        # A commit that hangs on a dead connection must not hold up the jobs behind it.
        timer = self._later(_OVERTAKE_AFTER, make_way)
        task.add_done_callback(self._turns.discard)
        task.add_done_callback(make_way)

    async def _run(self, turn: _Turn, signals: int, *, with_queues: bool) -> None:
        try:
            await self._database.write(turn.run)
        except Exception as error:
            self._take_back(turn)
            await self._recover(turn, error)
        else:
            self._take_back(turn)
            self._conclude(turn, missed=signals != self._signals, with_queues=with_queues)
            # The replies go first.
            asyncio.get_running_loop().call_soon(self._on_commit, turn.woken, *turn.written)

    def _take_back(self, turn: _Turn) -> None:
        if self._lent is turn.waiters:
            self._lent = None

    def _send_overdue_home(self, turn: _Turn) -> None:
        now = time.monotonic()
        for job in [job for job in turn.waiters if job.until <= now]:
            self._send_home(job)

    def _conclude(self, turn: _Turn, *, missed: bool, with_queues: bool) -> None:
        """`missed` says that a change may have come after the turn's attempts."""
        for queue in self._queues.values():
            # A job that joined during the turn may be one more that the change can serve.
            if not with_queues or not turn.waiters.issuperset(queue.jobs):
                queue.due |= bool(queue.awaits & turn.woken) and not self._first_still_waits(turn, queue)
        self._signals += bool(turn.woken)
        for job, outcome in turn.outcomes.items():
            job.arrived = True
            if isinstance(outcome, Waiting) and outcome.retry_in != 0 and job.until:
                self._hear(job, outcome, missed=missed)
            else:
                job.finish(outcome)
                self._leave(job)
                if job in turn.waiters and (rest := self._queues.get(job.queue)):
                    rest.due |= not self._first_still_waits(turn, rest)

    @staticmethod
    def _first_still_waits(turn: _Turn, queue: _Queue) -> bool:
        return any(isinstance(turn.outcomes.get(job), Waiting) for job in queue.jobs)

    def _hear(self, job: Job, answer: Waiting, *, missed: bool) -> None:
        queue = self._queues.setdefault(job.queue, _Queue(job.awaits, answer))
        if answer.progress > queue.answer.progress:
            queue.progress_at = time.monotonic()
        queue.answer, queue.looked_at = answer, time.monotonic()
        queue.due |= missed
        if queue.timer is not None:
            queue.timer.cancel()
        if answer.retry_in is not None:
            queue.timer = self._later(answer.retry_in + 0.002, self._look_again, queue)
        self._stand(queue, job)

    def _look_again(self, queue: _Queue) -> None:
        queue.due = True
        self._advance()

    async def _recover(self, turn: _Turn, error: Exception) -> None:
        """Nothing of the turn has been stored. Fail those jobs that must fail, and try the others again."""
        failed, again = [*turn.jobs, *turn.waiters], list[Job]()
        if isinstance(error, _Spoiled):
            failed, again, error = (
                [error.job],
                [job for job in turn.jobs if job is not error.job],
                error.error,
            )
        elif not isinstance(error, RollqError) and turn.jobs and len(failed) > 1:
            # Whatever it was that the checks missed, it must fail only the job that it is in.
            failed = []
            for job in turn.jobs:
                await self._run(_Turn(self._name, [job], {}), self._signals, with_queues=False)
        for job in failed:
            job.finish(error)
            self._leave(job)
        self._jobs[:0] = again
        for queue in self._queues.values():
            queue.due = True
