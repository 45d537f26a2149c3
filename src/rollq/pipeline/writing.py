"""A pipeline that writes its result to a buffer."""

import copy
import hashlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollq.client.session import name_of
from rollq.core.config import BufferConfig
from rollq.core.errors import InvalidInput, RollqError
from rollq.items.experience import Experience
from rollq.pipeline.callers import Caller
from rollq.pipeline.chain import Metrics, timed
from rollq.pipeline.flow import Flow, Work
from rollq.pipeline.operators.base import Operator
from rollq.pipeline.operators.groups import Layers, flat, groups_in, in_layers
from rollq.producers.producer import AsyncProducer, Producer
from rollq.producers.slot import AsyncSlot, Slot
from rollq.transport.flow_control import Timeout

if TYPE_CHECKING:
    from rollq.pipeline.input_file import InputFile

AnyProducer = Producer | AsyncProducer


class Writing(Flow):
    def __init__(
        self,
        call: Caller,
        connect: Callable[..., AnyProducer],
        output: str | BufferConfig,
        operators: Sequence[Operator],
        *,
        save_input: str | BufferConfig | Path | None,
        acquire: bool,
        source: str | None = None,
    ) -> None:
        super().__init__(call, name_of(output), operators)
        self._saved: AnyProducer | InputFile | None = None
        if isinstance(save_input, Path):
            # Its locks are POSIX only, which should not stop the rest from loading elsewhere.
            from rollq.pipeline import input_file

            self._saved = input_file.InputFile(save_input)
        elif save_input is not None:
            _check_saved_buffer(save_input, output)
            self._saved = connect(_of_experiences(save_input))
        self._source = source
        self.output = connect(_of_experiences(output), source=source)
        # The output comes last, so that it is not left open when the other cannot be acquired.
        self._clients = producers = [
            one for one in (self._saved, self.output) if isinstance(one, AnyProducer)
        ]
        self._acquiring = producers if acquire else []

    async def process(
        self,
        experiences: Iterable[Experience],
        write_id: str | None,
        timeout: Timeout,
        slot: Slot | AsyncSlot | None,
    ) -> Metrics:
        if slot is not None:
            self._check_slot(slot)
        return await self.deliver(await self.prepare(experiences, write_id, timeout, slot))

    def _check_slot(self, slot: object) -> None:
        if not isinstance(slot, Slot | AsyncSlot):
            raise InvalidInput(f"slot takes what reserve returns, not a {type(slot).__name__}")
        if slot.buffer != self._buffer:
            raise InvalidInput(f"the slot is of {slot.buffer!r}, but the pipeline writes to {self._buffer!r}")
        if self._source not in (None, slot.source):
            raise InvalidInput(
                f"the slot is for the source {slot.source!r}, but the pipeline has {self._source!r}"
            )

    async def _open(self) -> None:
        if self._saved is not None and not isinstance(self._saved, AnyProducer):
            await self._call(self._saved.prepare)
        for producer in self._acquiring:
            await self._call(producer.acquire)

    def _finishing(self) -> list[Callable[[], Any]]:
        return [producer.release for producer in self._acquiring]

    async def _receive(self, work: Work) -> None:
        """Operators and the saved input get the source and the version that the output will."""
        if work.slot is not None:
            if len(work.layers) > 1:
                raise InvalidInput("a slot takes one group, but got several with one eid.tid")
            work.layers = [work.slot.stamped(work.layers[0])]
        if source := work.slot.source if work.slot else self._source:
            work.layers = [[_from(source, one) for one in layer] for layer in work.layers]
        if self._saved is None or not work.given:
            return
        # Write ids are unique only within an output, and pipelines to several may save to one place.
        saved_id = f"{self._buffer}:{_digest(work.write_id)}"
        with timed(work.metrics, "save_input"):
            if isinstance(self._saved, AnyProducer):
                await self._write(self._saved.write, work, saved_id)
            else:
                await self._call(self._saved.write, flat(work.layers), write_id=saved_id)

    async def _store(self, work: Work) -> None:
        # A slot that gets an empty write is given back.
        write = self.output.write if work.slot is None else work.slot.write
        work.metrics["duplicate"] = await self._write(write, work, work.write_id)

    async def _write(self, write: Callable[..., Any], work: Work, write_id: str) -> bool:
        """Store the work's layers, and return whether all were there already.

        A buffer makes one group of a write's experiences with the same source and `tid`. So groups that
        would merge go in further writes, under ids that follow from the first.
        """
        first, *others = self._writes(work.layers)
        send = partial(self._call, write, timeout=work.timeout)
        try:
            receipt = await send(first, write_id=write_id)
            # Earlier releases stored the whole call under this id, and no layer is as large as that.
            if receipt.duplicate and receipt.count >= sum(map(len, work.layers)):
                return True
            for number, layer in enumerate(others, 2):
                receipt = await send(layer, write_id=f"{_digest(write_id)}:{number}")
        except RollqError as error:
            if error.write_id is not None:
                error.details["write_id"] = work.write_id
            raise
        return bool(receipt.duplicate)

    def _writes(self, layers: Layers) -> Layers:
        if len(layers) == 1:
            return layers
        groups = [group for layer in layers for group in groups_in(layer)]
        return in_layers(groups, name=lambda one: (one.source, one.eid.tid))


def _from(source: str, experience: Experience) -> Experience:
    twin = copy.copy(experience)
    twin.source = source
    return twin


def _digest(write_id: str) -> str:
    """An id can be as long as the limit allows, so one that is made from it starts from its hash."""
    return hashlib.sha256(write_id.encode()).hexdigest()


def _of_experiences(buffer: str | BufferConfig) -> str | BufferConfig:
    if isinstance(buffer, BufferConfig) and buffer.kind != "experience":
        raise InvalidInput(f"a pipeline writes experiences, but {buffer.name!r} is a task buffer")
    return buffer


def _check_saved_buffer(saved: object, output: str | BufferConfig) -> None:
    if not isinstance(saved, str | BufferConfig) or (isinstance(saved, str) and set(saved) & set("./")):
        raise InvalidInput("save_input takes a buffer's name or config, or a pathlib.Path for a file")
    if name_of(saved) == name_of(output):
        raise InvalidInput(f"save_input must be another buffer than the output, {name_of(output)!r}")
