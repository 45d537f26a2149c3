"""The durable record of a verl run: each group once it has finished, and the batches made of them."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Set
from typing import Any

from rollq import Admin, BufferConfig, Consumer, Experience, InvalidInput, ItemInfo, Producer, new_launch
from rollq.integrations.storable import Converter
from rollq.integrations.verl.groups import Tags, list_tags, take_group, uid_of

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0


class Journal:
    """Knows where each group that is still in play is stored. A thread stores groups as they finish."""

    def __init__(self, buffer: str, name: str, **connection: Any) -> None:
        self._buffer = buffer
        # verl chooses the groups, and `record` lifts those to the front. A refused write would end the run.
        self._config = BufferConfig(
            name=buffer, order="priority", decay=0, max_experience_bytes=0, check_lengths=False
        )
        self._admin = Admin(**connection)
        self._producer = Producer(buffer, **connection)
        self._consumer = Consumer(buffer, name=name, launch=new_launch(), **connection)
        self._convert = Converter()
        self._positions: dict[str, list[int]] = {}
        self._newest = 0
        self.dropped: set[str] = set()
        """The groups that the buffer will not serve."""
        self.lock = threading.RLock()
        """Held while the thread works, so that it never sees a group that is half put back."""
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="rollq-verl", daemon=True)

    def declare(self, *, must_be_empty: bool) -> None:
        stored = {config.name: config for config in self._admin.list_buffers()}.get(self._buffer)
        # Limits such as retention are the user's to set.
        limits = stored.model_dump(exclude={"order", "decay"}) if stored else {}
        self._admin.create_buffer(BufferConfig(**self._config.model_dump() | limits))
        if stored and stored.check_lengths:
            self._admin.update_buffer(self._buffer, check_lengths=False)
        if must_be_empty and self._admin.stats(self._buffer).written:
            raise InvalidInput(
                f"trainer.resume_mode is 'disable', but buffer {self._buffer!r} holds an earlier run, whose "
                "rollouts would be trained on. Name another buffer, or delete this one"
            )

    def open(self, state: dict[str, Any] | None) -> None:
        """Go back to a checkpoint's `state_dict`, or with None to the beginning."""
        if state:
            self._consumer.load_state_dict(state["consumer"])
            self._newest = state["since"] - 1
        else:
            self._consumer.seek(1)
            self._consumer.state_dict()
        self._learn(self._admin.list_items(self._buffer, position_min=self._newest + 1, limit=None))
        if self._positions and not state:
            log.warning(
                "there is no checkpoint, but buffer %r holds %d groups of an earlier start, which will be "
                "trained on. If this is a new experiment, stop it and name another buffer",
                *(self._buffer, len(self._positions)),
            )
        self._thread.start()

    def state_dict(self, in_play: Collection[str]) -> dict[str, Any]:
        """Forget the groups that are done with, so that a resume need not list the whole run."""
        self._positions = {uid: self._positions[uid] for uid in in_play if uid in self._positions}
        self.dropped.intersection_update(in_play)
        firsts = [positions[0] for positions in self._positions.values() if positions]
        return {"consumer": self._consumer.state_dict(), "since": min(firsts, default=self._newest + 1)}

    @property
    def uids(self) -> Set[str]:
        return self._positions.keys()

    def _learn(self, items: list[ItemInfo]) -> None:
        for item in items:
            self._positions.setdefault(item.task_id, []).append(item.position)
            self._newest = max(self._newest, item.position)
            if item.state == "dropped":
                self.dropped.add(item.task_id)

    def _watch(self) -> None:
        closing = False
        while not closing:
            # A trainer that dies of an exception gets one last pass.
            closing = self._closing.wait(_POLL_SECONDS)
            try:
                self.store_finished()
            except Exception:
                # The trainer's next sample does the same work, and raises if the trouble lasts.
                log.exception("finished groups could not be stored in %r", self._buffer)

    def store_finished(self) -> None:
        with self.lock:
            tags = list_tags()
            trajectories: dict[str, Tags] = defaultdict(dict)
            for key, tag in sorted(tags.items()):
                if not tag.get("is_prompt"):
                    trajectories[uid_of(key)][key] = tag
            for uid, tag in tags.items():
                if tag.get("is_prompt") and tag["status"] == "finished" and uid not in self._positions:
                    self._store(uid, take_group(uid, tag["global_steps"], trajectories[uid], self._convert))

    def _store(self, uid: str, group: list[Experience]) -> None:
        receipt = self._producer.write(group, write_id=uid)
        self._positions[uid] = list(receipt.positions)
        self._newest = max(self._newest, receipt.positions[-1])
        if receipt.duplicate and not self._admin.count(
            self._buffer, positions=receipt.positions, state="ready"
        ):
            # An earlier start stored it, and it has since gone stale or been deleted.
            self.dropped.add(uid)

    def _of(self, uids: Iterable[str]) -> list[int]:
        return [position for uid in uids for position in self._positions[uid]]

    def fetch(self, uid: str) -> list[Experience]:
        """The stored group, which is empty if there is none or retention has deleted any of it."""
        if uid not in self._positions:
            return []
        group = self._admin.query(self._buffer, positions=self._positions[uid], limit=None)
        if len(group) == len(self._positions[uid]):
            return group
        self.dropped.add(uid)
        return []

    def discard(self, uids: Iterable[str]) -> None:
        for uid in set(uids) - self.dropped:
            self._admin.discard(self._buffer, positions=self._positions[uid])
            self.dropped.add(uid)

    def record(self, uids: list[str], version: int, floor: int) -> list[list[Experience]]:
        """Make the next batch of these groups, unless it was made before a restart. Returns its groups."""
        # The clock outranks every earlier choice, also one that a crash or a replay left unread.
        self._consumer.update_priorities(dict.fromkeys(self._of(uids), time.time()))
        return self._consumer.read(groups=len(uids), model_version=version, min_model_version=floor).groups

    def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join()
        for client in (self._consumer, self._producer, self._admin):
            client.close()
