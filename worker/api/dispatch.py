"""From NATS messages to handlers and back, within a bound on memory."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Coroutine
from typing import Any

from rollq.core.cancellation import stop
from rollq.core.checks import check_name
from rollq.core.complaints import Complaints
from rollq.core.errors import RollqError, TooLarge, Unavailable
from rollq.core.limits import KIB, MESSAGE_BYTES
from rollq.core.packing import Chunks
from rollq.transport import protocol
from rollq.transport.framing import Message
from rollq.transport.protocol import Transient
from rollq.worker.api import administering, consuming, exploring, producing, training
from rollq.worker.api.call import Call, Facilities, Handler

log = logging.getLogger(__name__)

VERBS: dict[str, Handler] = {
    **producing.VERBS,
    **consuming.VERBS,
    **administering.VERBS,
    **exploring.VERBS,
    **training.VERBS,
}
_QUEUE_GROUP = "workers"
# What a request costs beyond its bytes: a task, a parsed body, a reply.
_REQUEST_BYTES = 4 * KIB
# By then a request may be hanging on a dead database connection, and a copy deserves its chance.
_STUCK_AFTER = 30.0


class Dispatcher:
    def __init__(self, worker: Facilities, budget: int) -> None:
        self._worker = worker
        # Writes have a budget of their own, so that a flood of them cannot lock out reads and renewals.
        self._free = {True: budget, False: budget}
        self._tasks: set[asyncio.Task[None]] = set()
        self._in_hand: dict[tuple[str, str], float] = {}
        self._complaints = Complaints(log)
        prefix = worker.connection.settings.prefix
        for verb in VERBS:
            subject = protocol.subject(prefix, protocol.ALL if verb == "list" else "*", verb)
            worker.connection.subscribe(subject, self._on_message, _QUEUE_GROUP)

    def _on_message(self, message: Message) -> None:
        # A reply is published with the worker's permissions, so it may only ever go to an inbox.
        if not message.reply.startswith("_"):
            return
        # A client that hears nothing sends a copy, and takes the answer to any of them. Working on each
        # would only make a slow worker slower.
        key = message.subject, message.headers.get(protocol.CALL_HEADER, message.reply)
        if time.monotonic() < self._in_hand.get(key, 0):
            return
        _, buffer, verb = message.subject.rsplit(".", 2)
        cost, pool = len(message.data) + _REQUEST_BYTES, verb in ("write", "set", "finish", "save", "stash")
        if self._free[pool] <= 0:
            self._worker.metrics.overloads.inc()
            self._start(
                self._reply(message.reply, protocol.pack_error(Transient("the worker is overloaded")))
            )
            return
        self._free[pool] -= cost
        self._in_hand[key] = time.monotonic() + _STUCK_AFTER
        call = Call(self._worker, buffer, message.data, protocol.CALL_HEADER in message.headers)
        task = self._start(self._answer(call, verb, message.reply))

        def done(_: object) -> None:
            self._in_hand.pop(key, None)
            self._free[pool] += cost

        task.add_done_callback(done)

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _answer(self, call: Call, verb: str, reply_to: str) -> None:
        start, metrics = time.monotonic(), self._worker.metrics
        try:
            reply = await self._handle(call, verb)
        except Exception as error:
            if not isinstance(error, RollqError):
                log.exception("%s on %r failed", verb, call.buffer)
                error = RollqError(f"the worker failed with {type(error).__name__}; its log has the details")
            elif isinstance(error, Unavailable):
                self._complaints.note("requests are failing", error)
            metrics.errors.labels(verb, error.code).inc()
            reply = protocol.pack_error(error)
        await self._reply(reply_to, reply)
        metrics.requests.labels(verb).observe(time.monotonic() - start - call.waited)

    async def _handle(self, call: Call, verb: str) -> Chunks:
        if verb != "list":
            check_name(call.buffer)
        if (size := len(call.data)) > MESSAGE_BYTES:
            raise TooLarge(f"a request has at most {MESSAGE_BYTES} bytes", size=size, limit=MESSAGE_BYTES)
        reply = protocol.pack_result(await VERBS[verb](call))
        if (size := sum(map(len, reply))) > (limit := self._worker.connection.max_payload):
            raise TooLarge(f"the reply would be over NATS's limit of {limit} bytes", size=size, limit=limit)
        return reply

    async def _reply(self, subject: str, data: Chunks) -> None:
        # If this is lost, the client asks again.
        with contextlib.suppress(RollqError):
            await self._worker.connection.publish(subject, data)

    async def drain(self, timeout: float) -> None:
        """Finish the requests in hand. Any that take too long are cut off, and their clients ask again."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout)
        await stop(*self._tasks)
