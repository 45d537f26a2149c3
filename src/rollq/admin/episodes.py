"""Reading a buffer by episodes: their facts without any download, and their experiences on demand."""

import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypedDict

from msgspec.structs import replace

from rollq.admin.admin import Admin
from rollq.admin.operations import Operations
from rollq.client.decoding import decoder_for
from rollq.client.download import download
from rollq.client.fronts import blocking
from rollq.client.session import Description
from rollq.core.errors import CorruptItem, InvalidInput
from rollq.core.limits import MIB
from rollq.items.experience import Experience
from rollq.transport.protocol import Entry, reply_unpacker

log = logging.getLogger(__name__)

_LOOKED_UP_AT_ONCE = 512
_OPEN_BYTES = 16 * MIB
# A request that took longer met an outage, not a busy database.
_LONGEST_REST = 0.5


class Stored(NamedTuple):
    """One experience of an episode, before it is opened."""

    entry: Entry
    state: str
    drop_reason: str | None
    tokens: int


class Opened(NamedTuple):
    stored: Stored
    experience: Experience


class _Entries(TypedDict):
    episodes: list[list[Stored]]


_unpack_entries = reply_unpacker(_Entries)


async def _look_up(operations: Operations, name: str, positions: Sequence[int]) -> list[list[Stored]]:
    session = operations._session
    reply: _Entries = await session.call(
        name, "entries", {"positions": positions}, session.deadline(), _unpack_entries
    )
    return reply["episodes"]


async def _download(
    operations: Operations, buffer: Description, entries: list[Entry], fields: Sequence[str] | None
) -> dict[int, Experience]:
    session = operations._session
    return await download(
        session, buffer, entries, await decoder_for(buffer, fields, "numpy"), session.deadline()
    )


class Episodes(Admin):
    """An admin for one buffer of experiences."""

    _ask = blocking(Operations._call)
    _describe = blocking(Operations._describe)
    _look_up = blocking(_look_up)
    _download = blocking(_download)

    def __init__(self, name: str, **options: Any) -> None:
        super().__init__(**options)
        self.name = name
        try:
            self.buffer = self._describe(name)
            if self.buffer.config.kind == "task":
                raise InvalidInput(f"{name!r} holds tasks, which have no episodes; export it instead")
        except BaseException:
            self.close()
            raise

    @property
    def of_experiment(self) -> bool:
        return self.buffer.experiment_settings is not None

    def ask(self, verb: str, **body: Any) -> Any:
        return self._ask(self.name, verb, **body)

    def pages(self, verb: str, **body: Any) -> Iterator[dict[str, Any]]:
        """Each reply of a paged verb. A rest after each leaves a worker half its time for training."""
        while True:
            start = time.monotonic()
            reply = self.ask(verb, **body)
            took = time.monotonic() - start
            yield reply
            if reply["after"] is None:
                return
            time.sleep(min(took, _LONGEST_REST))
            # The first reply fixes the end, or a buffer that is written faster than this would have none.
            body |= {key: reply[key] for key in ("after", "until") if key in reply}

    def open(self, positions: Sequence[int], fields: Sequence[str] | None) -> Iterator[list[Opened]]:
        """The episode at each position, with its deciding step last. One that is deleted is empty."""
        done = 0
        while done < len(positions):
            found = self._look_up(self.name, list(positions[done : done + _LOOKED_UP_AT_ONCE]))
            done += len(found)
            # A reply has each record's layout once.
            layouts = {_record(one): one.entry.layout for run in found for one in run if one.entry.layout}
            for page in _by_size(found):
                opened = self._open_all([one for run in page for one in run], layouts, fields)
                for run in page:
                    yield [Opened(one, opened[at]) for one in run if (at := one.entry.position) in opened]

    def _open_all(
        self, items: list[Stored], layouts: dict[int, bytes], fields: Sequence[str] | None
    ) -> dict[int, Experience]:
        wanted = {one.entry.position: one for one in items}
        while True:
            entries = [replace(one.entry, layout=layouts.get(_record(one))) for one in wanted.values()]
            try:
                return self._download(self.buffer, entries, fields)
            except CorruptItem as error:
                if wanted.pop(error.position).drop_reason != "discarded":
                    raise
                log.warning("the discarded item at position %d does not decode", error.position)


def _record(item: Stored) -> int:
    return item.entry.record or item.entry.position


def _by_size(episodes: list[list[Stored]]) -> Iterator[list[list[Stored]]]:
    page, size = [], 0
    for episode in episodes:
        page.append(episode)
        if (size := size + sum(one.entry.size for one in episode)) >= _OPEN_BYTES or episode is episodes[-1]:
            yield page
            page, size = [], 0


def final(episode: Sequence[Opened]) -> Experience:
    """The experience with the final answer. An experiment's may be in any branch, as `info` tells."""
    if all(type(one.experience.info.get("last_turn")) is int for one in episode):
        return max(episode, key=lambda one: one.experience.info["last_turn"]).experience
    return episode[-1].experience


def conversation(experience: Experience) -> list[Any] | None:
    """Its messages with the response, which some explorers keep apart, or else its two texts as a chat."""
    prompt, response = experience.prompt_text, experience.response_text
    messages = list(experience.messages or ([] if prompt is None else [{"role": "user", "content": prompt}]))
    if response is not None and not (messages and role_of(messages[-1]) == "assistant"):
        messages.append({"role": "assistant", "content": response})
    return messages or None


def role_of(message: Any) -> Any:
    return message.get("role") if isinstance(message, dict) else None


CONVERSATION_FIELDS = ("info", "messages", "prompt_text", "response_text")
