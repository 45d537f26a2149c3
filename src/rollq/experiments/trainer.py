"""`Trainer` and `AsyncTrainer`: a named consumer that goes by steps."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, Self, TypedDict

from rollq.client.fronts import AsyncClient, BlockingClient, awaitable, blocking, run_async, run_blocking
from rollq.client.session import Session, new_id
from rollq.consumers.cursor import Cursor
from rollq.consumers.engine import ConsumerEngine
from rollq.consumers.membership import Membership
from rollq.consumers.options import Ask, ConsumerOptions
from rollq.core.checks import check_int, check_name, check_text
from rollq.core.errors import EndOfStream, InvalidInput
from rollq.core.experiment_config import TRAINER, ExperimentConfig
from rollq.core.limits import MAX_GROUP_SIZE, MAX_WEIGHTS_BYTES
from rollq.core.packing import unpack
from rollq.experiments.link import Link, check_step
from rollq.experiments.reports import Version
from rollq.experiments.training_batch import AsyncTrainingBatch, Step, TrainingBatch
from rollq.items.tensors import Tensors
from rollq.transport.flow_control import Deadline, Default, Timeout


class TrainerOptions(TypedDict, total=False):
    dp_rank: int | None
    dp_size: int | None
    launch: str | None
    process_group: Any
    prefetch: int
    fields: Sequence[str] | None
    tensors: Tensors | None


def _ranks(dp_rank: int | None, dp_size: int | None, launch: str | None, group: Any) -> tuple[int, int, str]:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and not (distributed.is_available() and distributed.is_initialized()):
        distributed = None
    if (dp_rank is None) != (dp_size is None) or (
        group is not None and (dp_size is not None or not distributed)
    ):
        raise InvalidInput("give dp_rank with dp_size, or a process_group of torch.distributed, or neither")
    if dp_rank is None or dp_size is None:
        dp_rank, dp_size = (
            (distributed.get_rank(group), distributed.get_world_size(group)) if distributed else (0, 1)
        )
    elif launch is None and dp_size != 1 and not distributed:
        raise InvalidInput(
            "ranks find each other by their launch: give all of them the same launch=..., "
            "and a new one at each start of the job"
        )
    token = [launch or new_id()]
    if launch is None and distributed:
        first = 0 if group is None else distributed.get_global_rank(group, 0)
        distributed.broadcast_object_list(token, src=first, group=group)
    return dp_rank, dp_size, token[0]


def consumer_options(
    *,
    dp_rank: int | None = None,
    dp_size: int | None = None,
    launch: str | None = None,
    process_group: Any = None,
    prefetch: int = 0,
    fields: Sequence[str] | None = None,
    tensors: Tensors | None = None,
) -> ConsumerOptions:
    """With torch.distributed this is a collective, unless it is given a launch."""
    dp_rank, dp_size, launch = _ranks(dp_rank, dp_size, launch, process_group)
    if isinstance(fields, str):
        raise InvalidInput(f"fields takes a list of names, such as [{fields!r}]")
    return ConsumerOptions(
        name=TRAINER,
        launch=launch,
        dp_rank=dp_rank,
        dp_size=dp_size,
        # The workers decide how many groups a step has.
        groups=dp_size,
        drop_last=False,
        prefetch=prefetch,
        # Advantages are laid over the mask.
        fields=None if fields is None else [*fields, "action_mask"],
        tensors=tensors,
        auto_ack=True,
        void_unfit=True,
        wait=False,
        lease=60.0,
        keep_checkpoints=3,
        **dict.fromkeys(("reader", "batch_size", "batch_tokens", "max_batches")),
    )


class TrainerEngine(ConsumerEngine):
    def __init__(
        self, declared: ExperimentConfig | str, session: Session, options: ConsumerOptions, step: int
    ) -> None:
        self._link, self._first_step = Link(declared, session), step
        super().__init__(self._link.name, session, options)
        self._first_number = 1
        self._published: Version | None = None

    async def _register(self, deadline: Deadline) -> Membership:
        await self._link.open(deadline)
        member = await super()._register(deadline)
        self._polls.go_to(
            Cursor(buffer=self._buffer, consumer=member.id, next=self._first_number, batches=self._first_step)
        )
        return member

    async def _enter(self, request: dict[str, Any], deadline: Deadline) -> Any:
        reply = await self._link.call("resume", request | {"step": self._first_step}, deadline)
        self._first_number = reply["first"]
        return reply

    async def start(self) -> None:
        await self._join(self._session.deadline())

    def _step(self, member: Membership) -> int:
        """That of the last batch which the caller has taken."""
        self._polls.note_taken()
        return self._polls.cursor.batches - member.given_back

    async def next_step(self, timeout: Timeout) -> Step:
        deadline = self._session.deadline(timeout)
        version = self._step(await self._join(deadline))
        delivery = await self.prepare(Ask(self.options.demand(), model_version=version), timeout)
        request, figures = {"number": delivery.number, "dp_size": self.options.dp_size}, b""
        while True:
            page = await self._link.call("figures", request | {"start": len(figures)})
            if len(figures := figures + page["data"]) >= page["size"]:
                return Step(version + 1, delivery, (await self._link.open()).rule, **unpack(figures))

    async def _tell(self, verb: str, body: dict[str, Any]) -> Any:
        deadline = self._session.deadline()
        return await (await self._join(deadline)).call(verb, body, deadline)

    async def publish(self, step: int, weights: str | os.PathLike[str] | None = None) -> Version:
        """Announce a version, once its weights are whole and every engine behind a gateway serves them.

        Explorers get the one that was published last. One rank may call this, or all.
        """
        if weights is not None:
            text = os.fspath(weights) if isinstance(weights, os.PathLike) else weights
            weights = check_text(text, "weights", MAX_WEIGHTS_BYTES)
        told = await self._tell(
            "announce", {"step": check_step(step), "weights": weights, "request_id": new_id()}
        )
        self._published = self._link.remember(told)
        return self._published

    async def saved(self, step: int) -> None:
        """Say that the checkpoint of a step is complete. Retention spares all that follows the last three."""
        await self._tell("saved", {"step": check_step(step)})

    async def evaluate(self, tasks: str, *, episodes: int = 1, source: str | None = None) -> None:
        """Have the explorers answer a task buffer with the latest version, ahead of new groups.

        A repeat for that version and buffer does nothing. `source` says whose explorers and judges it is for.
        """
        request: dict[str, Any] = {"tasks": check_name(tasks, "task buffer"), "source": source}
        request["episodes"] = check_int(episodes, "episodes", 1, MAX_GROUP_SIZE)
        own = self._published
        # A rank that is ahead may have published the next one already.
        if own and own.step == self._step(await self._join(self._session.deadline())):
            request["version"] = own.id
        await self._tell("evaluate", request)


class Trainer(BlockingClient[TrainerEngine]):
    """What `Experiment.trainer` returns. Iterating yields each step's batch until the tasks have run out."""

    def __init__(self, build: Callable[[], TrainerEngine]) -> None:
        super().__init__(build)
        try:
            run_blocking(self._engine.start())
        except BaseException as error:
            run_blocking(self._close(error))
            raise

    def read(self, *, timeout: Timeout = Default.TIMEOUT) -> TrainingBatch:
        """Return the next step's batch, waiting until it can be filled."""
        while True:
            step = run_blocking(self._engine.next_step(timeout))
            batch = TrainingBatch.of(step, self)
            if step.delivery.take():
                return batch

    publish = blocking(TrainerEngine.publish)
    saved = blocking(TrainerEngine.saved)
    evaluate = blocking(TrainerEngine.evaluate)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> TrainingBatch:
        try:
            return self.read()
        except EndOfStream:
            raise StopIteration from None


class AsyncTrainer(AsyncClient[TrainerEngine]):
    """`Trainer` for asyncio. It starts when its block is entered, or at its first call."""

    async def __aenter__(self) -> Self:
        try:
            await run_async(self._engine.start())
        except BaseException as error:
            await run_async(self._close(error))
            raise
        return self

    async def read(self, *, timeout: Timeout = Default.TIMEOUT) -> AsyncTrainingBatch:
        """Return the next step's batch, waiting until it can be filled. Cancelling this loses nothing."""
        while True:
            step = await run_async(self._engine.next_step(timeout))
            batch = AsyncTrainingBatch.of(step, self)
            if step.delivery.take():
                return batch

    publish = awaitable(TrainerEngine.publish)
    saved = awaitable(TrainerEngine.saved)
    evaluate = awaitable(TrainerEngine.evaluate)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> AsyncTrainingBatch:
        try:
            return await self.read()
        except EndOfStream:
            raise StopAsyncIteration from None
