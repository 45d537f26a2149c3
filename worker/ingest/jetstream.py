"""Each buffer's JetStream work queue.

This speaks JetStream's JSON API directly. nats-py's helpers belong to one connection, which ours outlives.
They also rebuild a stream's config from the fields they know, so an update would reset an operator's others.
"""

import asyncio
import base64
import contextlib
import json
import logging
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import nats.errors

from rollq.core.complaints import Complaints
from rollq.core.errors import NotAuthorized, Unavailable
from rollq.transport import protocol
from rollq.transport.connection import Connection, NoAnswer, NoResponders
from rollq.transport.framing import Message
from rollq.transport.nats_client import LOST, metadata
from rollq.transport.protocol import Transient
from rollq.worker.settings import WorkerSettings

log = logging.getLogger(__name__)

# How long a dead worker's messages wait before another gets them.
ACK_WAIT = 5.0
_CONSUMER = "workers"
_API_TIMEOUT = 2.0
_PULL_WAIT = 4.0
# After a pull that brought nothing. Should a long one get lost, the look for strays takes its place.
_IDLE_PULL_WAIT = 30.0
# A cluster that is electing a leader drops pulls without a word, so ones in doubt are kept short.
_PROBE_WAIT = 0.25
_PULL_GRACE = 1.0
_PULL_MESSAGES = 16
_NANOSECONDS = 10**9
_NO_SUCH_STREAM_OR_MESSAGE = {10059, 10037}
_NOT_ENABLED = {10039, 10076}
# A cluster cannot place a stream while one of its servers is down, and calls that a bad request too.
_NO_PEERS = 10005
_LOWER_STREAM_BYTES = "lower the worker's stream_bytes, or give JetStream more storage"
# Refusals that last until somebody changes a setting, as does any other with the status 400.
_REMEDIES = {
    10002: _LOWER_STREAM_BYTES,
    10027: "raise the account's max_streams, or delete a buffer",
    10047: _LOWER_STREAM_BYTES,
    10074: "set the worker's stream_replicas to 1, or run a cluster",
    10113: "set the worker's stream_bytes",
    10122: "lower the worker's stream_bytes",
}
_HUNG_AFTER = 4


class Refused(Unavailable):
    """JetStream will not do this until its settings or the worker's are changed."""


class JetStreamOff(Refused):
    """This NATS has no JetStream, or this user may not use it."""


def _failure(method: str, error: dict[str, Any]) -> Unavailable:
    code = error.get("err_code", 0)
    if code in _NOT_ENABLED:
        return JetStreamOff("JetStream is off for the worker's account; enable it there, or use write")
    message = f"JetStream refused {method}: {error.get('description')}"
    if code in _REMEDIES:
        return Refused(f"{message}; {_REMEDIES[code]}")
    return Refused(message) if error.get("code") == 400 and code != _NO_PEERS else Transient(message)


@dataclass(eq=False)
class Published:
    """A message in a stream."""

    sequence: int
    data: bytes | bytearray
    reply: str = ""
    """Where to acknowledge it, if it was pulled."""


class Streams:
    def __init__(self, connection: Connection, settings: WorkerSettings) -> None:
        self._connection = connection
        self._settings = settings
        self._complaints = Complaints(log)
        self._obstacles: dict[str, Unavailable] = {}
        self._outage: Transient | None = None
        self._unanswered = Counter[str]()

    def describe(self, buffer: str) -> dict[str, Any]:
        """What a client whose publish gets nowhere needs to know: why, and whether waiting may help."""
        obstacle = self._outage or self._obstacles.get(buffer)
        reply: dict[str, Any] = {"jetstream": self._outage is not None or self._connection.has_jetstream}
        if obstacle is not None:
            reply["publish_error"] = {"message": obstacle.message, "retry": not isinstance(obstacle, Refused)}
        return reply

    @contextlib.contextmanager
    def suspended(self, cause: str) -> Iterator[None]:
        """While JetStream is stopped on purpose, its streams must not be taken for absent or empty."""
        self._outage = Transient(cause)
        try:
            yield
        finally:
            self._outage = None
            self._unanswered.clear()
            self._obstacles.clear()

    @property
    def hung(self) -> bool:
        """Whether some request has timed out several times in a row."""
        return any(count >= _HUNG_AFTER for count in self._unanswered.values())

    def _name(self, buffer: str) -> str:
        # "~" cannot occur in either half, so no two buffers share a stream.
        return f"{self._settings.prefix}~{buffer}"

    def _subject(self, buffer: str) -> str:
        return protocol.subject(self._settings.prefix, buffer, protocol.PUBLISH)

    async def _api(self, method: str, body: dict[str, Any] | None = None) -> dict[str, Any] | None:
        """Call the API. None means that there is no such stream or message."""
        data = b"" if body is None else json.dumps(body).encode()
        try:
            reply: dict[str, Any] = json.loads((await self._request(method, data)).data)
            if "error" in reply and reply["error"].get("err_code") not in _NO_SUCH_STREAM_OR_MESSAGE:
                raise _failure(method, reply["error"])
        except Unavailable:
            if self._outage is not None:
                raise Transient(self._outage.message) from None
            raise
        return None if "error" in reply else reply

    async def _request(self, method: str, data: bytes) -> Message:
        try:
            message = await self._connection.request(f"$JS.API.{method}", data, _API_TIMEOUT)
        except NotAuthorized:
            raise JetStreamOff("the worker's user may not use JetStream; allow it $JS.API.>") from None
        except NoResponders:
            if self._connection.has_jetstream:
                raise Transient("JetStream is starting or stopping") from None
            raise JetStreamOff("JetStream is off. Start nats-server with -js, or use write") from None
        except NoAnswer:
            self._unanswered[method] += 1
            raise
        del self._unanswered[method]
        return message

    async def ensure(self, buffer: str) -> None:
        """Create the buffer's stream, or bring its size and replicas in line with the settings."""
        try:
            await self._ensure(buffer)
        except Unavailable as error:
            self._obstacles[buffer] = error
            raise
        self._obstacles.pop(buffer, None)

    async def _ensure(self, buffer: str) -> None:
        name = self._name(buffer)
        sizing = {
            "max_bytes": self._settings.stream_bytes or -1,
            "num_replicas": self._settings.stream_replicas,
        }
        found = await self._api(f"STREAM.INFO.{name}")
        if found is None:
            subjects = [self._subject(buffer)]
            # By default a full stream deletes its oldest messages. Ours refuses new ones instead.
            config = {"name": name, "subjects": subjects, "retention": "workqueue", "discard": "new"}
            await self._api(f"STREAM.CREATE.{name}", {**config, "storage": "file", **sizing})
        else:
            # Shrinking a stream below its contents would delete them, so that has to wait.
            if sizing["max_bytes"] > 0 and found["state"]["messages"]:
                sizing["max_bytes"] = found["config"]["max_bytes"]
            if not sizing.items() <= found["config"].items():
                try:
                    await self._api(f"STREAM.UPDATE.{name}", found["config"] | sizing)
                except Refused as error:
                    # What is in the stream must still be stored.
                    self._complaints.note("a stream keeps its size and replicas", error)
        consumer = {
            "durable_name": _CONSUMER,
            "ack_policy": "explicit",
            "ack_wait": int(ACK_WAIT * _NANOSECONDS),
        }
        await self._api(
            f"CONSUMER.DURABLE.CREATE.{name}.{_CONSUMER}", {"stream_name": name, "config": consumer}
        )

    async def delete(self, buffer: str) -> None:
        self._obstacles.pop(buffer, None)
        with contextlib.suppress(JetStreamOff):
            await self._api(f"STREAM.DELETE.{self._name(buffer)}")

    async def _state(self, buffer: str) -> dict[str, Any]:
        found = await self._api(f"STREAM.INFO.{self._name(buffer)}")
        return found["state"] if found else {"messages": 0}

    async def backlog(self, buffer: str) -> int | None:
        """How many messages wait to be stored. None without JetStream; `Transient` if it does not answer."""
        try:
            return int((await self._state(buffer))["messages"])
        except JetStreamOff:
            return None

    async def is_empty(self, buffer: str) -> bool:
        try:
            return not await self.backlog(buffer)
        except Unavailable:
            return False

    async def backlog_age(self, buffer: str) -> float:
        """How long the oldest message has waited."""
        try:
            state = await self._state(buffer)
        except JetStreamOff:
            return 0
        return (
            max(time.time() - datetime.fromisoformat(state["first_ts"]).timestamp(), 0)
            if state["messages"]
            else 0
        )

    async def heads(self) -> dict[str, int]:
        """The number of the oldest message of each buffer that has any. One request covers hundreds."""
        states: dict[str, dict[str, Any]] = {}
        request: dict[str, Any] = {"subject": self._subject("*"), "offset": 0}
        while (page := await self._api("STREAM.LIST", request)) is not None:
            states |= {one["config"]["name"]: one["state"] for one in page["streams"] or ()}
            request["offset"] += page["limit"]
            if len(page["streams"] or ()) + len(page.get("missing", ())) < page["limit"]:
                break
        return {name.partition("~")[2]: one["first_seq"] for name, one in states.items() if one["messages"]}

    async def span(self, buffer: str) -> range | None:
        """The numbers from the oldest message to the latest, if there is any."""
        state = await self._state(buffer)
        return range(state["first_seq"], state["last_seq"] + 1) if state["messages"] else None

    async def get(self, buffer: str, sequence: int) -> Published | None:
        """The first message from this number on, straight from the stream rather than by its consumer."""
        request = {"seq": sequence, "next_by_subj": self._subject(buffer)}
        found = await self._api(f"STREAM.MSG.GET.{self._name(buffer)}", request)
        if found is None:
            return None
        return Published(found["message"]["seq"], base64.b64decode(found["message"].get("data", "")))

    async def remove(self, buffer: str, message: Published) -> None:
        await self._api(
            f"STREAM.MSG.DELETE.{self._name(buffer)}", {"seq": message.sequence, "no_erase": True}
        )

    async def pull(self, buffer: str, *, in_doubt: bool = False, idle: bool = False) -> list[Published]:
        """Wait a while for a message, and take what is ready behind it. Empty if nothing came."""
        wait = _PROBE_WAIT if in_doubt else _IDLE_PULL_WAIT if idle else _PULL_WAIT
        messages = await self._pull(buffer, {"batch": 1, "expires": int(wait * _NANOSECONDS)}, wait)
        if messages and (more := min(metadata(messages[0]).num_pending, _PULL_MESSAGES - 1)):
            with contextlib.suppress(Transient):
                messages += await self._pull(buffer, {"batch": more, "no_wait": True}, 0)
        return [Published(metadata(one).sequence.stream, one.data, one.reply) for one in messages]

    async def _pull(self, buffer: str, request: dict[str, Any], wait: float) -> list[Message]:
        client, inbox = await self._connection.ensure(), self._connection.new_inbox()
        subject = f"$JS.API.CONSUMER.MSG.NEXT.{self._name(buffer)}.{_CONSUMER}"
        arrivals: asyncio.Queue[Message | None] = asyncio.Queue()
        messages: list[Message] = []
        try:
            subscription = client.listen(inbox, arrivals.put_nowait)
            try:
                # Nothing answers this, but it fails when the connection does.
                with self._connection.expect(subject) as (_, lost):
                    lost.add_done_callback(lambda _: arrivals.put_nowait(None))
                    client.send(subject, [json.dumps(request).encode()], inbox)
                    while len(messages) < request["batch"]:
                        async with asyncio.timeout(wait + _PULL_GRACE):
                            message = await arrivals.get()
                        if message is None:
                            raise nats.errors.Error(lost.exception())
                        # Only real messages have a subject to acknowledge them on; the rest are reports.
                        if message.reply:
                            messages.append(message)
                        elif message.status in ("404", "408"):
                            break
                        else:
                            raise nats.errors.Error(f"status {message.status}")
            finally:
                # An error from here would take the place of a cancellation, and the worker would never stop.
                with contextlib.suppress(*LOST):
                    client.stop_listening(subscription)
        except LOST as error:
            if not messages:
                raise Transient(f"the stream of {buffer!r} does not answer ({error!r})") from None
        return messages
