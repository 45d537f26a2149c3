"""Each buffer's JetStream work queue.

This speaks JetStream's JSON API directly: nats-py's helpers belong to one connection, which ours outlives.
"""

import asyncio
import base64
import contextlib
import json
import time
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import nats.errors

from rollq.core.errors import NotAuthorized, Unavailable
from rollq.transport import protocol
from rollq.transport.connection import Connection, NoResponders
from rollq.transport.framing import Message
from rollq.transport.nats_client import LOST, metadata
from rollq.transport.protocol import Transient
from rollq.worker.settings import WorkerSettings

# How long a dead worker's messages wait before another gets them.
ACK_WAIT = 5.0
_CONSUMER = "workers"
_API_TIMEOUT = 2.0
_PULL_WAIT = 4.0
# A cluster that is electing a leader drops pulls without a word, so ones in doubt are kept short.
_PROBE_WAIT = 0.25
_PULL_GRACE = 1.0
_PULL_MESSAGES = 16
_NANOSECONDS = 10**9
_STREAM_NOT_FOUND = 10059
_NOT_ENABLED = {10039, 10076}


class JetStreamOff(Unavailable):
    """This NATS has no JetStream, or this user may not use it."""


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

    def _name(self, buffer: str) -> str:
        # "~" cannot occur in either half, so no two buffers share a stream.
        return f"{self._settings.prefix}~{buffer}"

    def _subject(self, buffer: str) -> str:
        return protocol.subject(self._settings.prefix, buffer, protocol.PUBLISH)

    async def _api(self, method: str, body: dict[str, Any] | None = None) -> dict[str, Any] | None:
        """Call the API. None means that there is no such stream."""
        data = b"" if body is None else json.dumps(body).encode()
        try:
            message = await self._connection.request(f"$JS.API.{method}", data, _API_TIMEOUT)
        except (NoResponders, NotAuthorized) as error:
            if isinstance(error, NoResponders) and self._connection.has_jetstream:
                raise Transient("JetStream is starting or stopping") from None
            raise JetStreamOff("JetStream is off, or this worker's user may not use it") from None
        reply: dict[str, Any] = json.loads(message.data)
        code = reply.get("error", {}).get("err_code")
        if code in _NOT_ENABLED:
            raise JetStreamOff("JetStream is off for this account")
        if "error" in reply and code != _STREAM_NOT_FOUND:
            raise Transient(f"JetStream refused {method}: {reply['error'].get('description')}")
        return None if "error" in reply else reply

    async def ensure(self, buffer: str) -> None:
        """Create the buffer's stream, or bring its size and replicas in line with the settings."""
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
                await self._api(f"STREAM.UPDATE.{name}", found["config"] | sizing)
        consumer = {
            "durable_name": _CONSUMER,
            "ack_policy": "explicit",
            "ack_wait": int(ACK_WAIT * _NANOSECONDS),
        }
        await self._api(
            f"CONSUMER.DURABLE.CREATE.{name}.{_CONSUMER}", {"stream_name": name, "config": consumer}
        )

    async def delete(self, buffer: str) -> None:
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
        except Transient:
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

    async def head(self, buffer: str) -> int | None:
        """The number of the oldest message, if there is any."""
        state = await self._state(buffer)
        return int(state["first_seq"]) if state["messages"] else None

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

    async def pull(self, buffer: str, *, in_doubt: bool = False) -> list[Published]:
        """Wait a while for a message, and take what is ready behind it. Empty if nothing came."""
        wait = _PROBE_WAIT if in_doubt else _PULL_WAIT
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
