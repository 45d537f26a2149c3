"""`Experiment` and `AsyncExperiment`."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, Unpack

from rollq.client.fronts import (
    AsyncClient,
    BlockingClient,
    Client,
    awaitable,
    blocking,
    run_async,
    run_blocking,
)
from rollq.client.session import Session
from rollq.core.checks import check_name
from rollq.core.errors import EndOfStream, InvalidInput, ReadTimeout
from rollq.core.experiment_config import ExperimentConfig
from rollq.experiments import calls
from rollq.experiments.attempts import Ender
from rollq.experiments.calls import AsyncModelCall, ModelCall
from rollq.experiments.dealing import Dealing, Hand, Wish
from rollq.experiments.engine import ExperimentEngine
from rollq.experiments.episode import AsyncEpisode, AsyncJob, Episode, Job
from rollq.experiments.link import check_step
from rollq.experiments.trainer import AsyncTrainer, Trainer, TrainerEngine, TrainerOptions, consumer_options
from rollq.transport.flow_control import DEFAULT_TIMEOUT, Deadline
from rollq.transport.settings import ConnectionOptions, ConnectionSettings

T = TypeVar("T")
Sources = Sequence[str] | str | None


class _Experiment(Client[ExperimentEngine]):
    def __init__(
        self,
        name: str,
        *,
        tasks: str | Mapping[str, str] | None = None,
        mix: Mapping[str, float] | None = None,
        group_size: int | None = None,
        groups_per_step: int | None = None,
        max_staleness: int = 2,
        epochs: int | None = 1,
        seed: int | None = 0,
        advantage_fn: str | Mapping[str, Any] | None = "grpo",
        drop_constant_groups: bool = False,
        requires: Sequence[str] = (),
        max_attempts: int = 3,
        temperature: float = 1.0,
        hold_timeout: float = 1800.0,
        retention_bytes: int | None = None,
        retention_seconds: float | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        **connection: Unpack[ConnectionOptions],
    ) -> None:
        """With settings the experiment is declared on first use; with only a name it must exist already.

        Args:
            tasks: A task buffer's name, or one for each source.
            mix: The sources' shares of a batch. Default: equal.
            group_size: Episodes for each task.
            groups_per_step: Groups in each batch.
            max_staleness: By how many steps a group may trail the weights that train on it.
            epochs: Passes over the tasks. None is endless.
            seed: Of each pass's shuffle. None keeps the tasks' order.
            advantage_fn: grpo, rloo, reinforce, opmd, asymre, rec, `{"name": ..., "args": ...}` or None.
            drop_constant_groups: Drop a group whose rewards are all equal, and deal another task.
            requires: Fields beside the reward that the trainer waits for.
            max_attempts: For each episode.
            temperature: What explorers and gateways sample at.
            hold_timeout: Seconds for an attempt, and for a finished group to get its rewards and fields.
            timeout: Seconds without progress before a call gives up. None waits forever.
        """
        arguments, known = locals(), ExperimentConfig.model_fields
        given = {
            key: arguments[key]
            for key, field in known.items()
            if arguments[key] != (None if field.is_required() else field.default)
        }
        if len(given) > 1 and (
            missing := [key for key in ("tasks", "group_size", "groups_per_step") if key not in given]
        ):
            raise InvalidInput(
                f"declaring an experiment needs {' and '.join(missing)}; opening one, only its name"
            )
        self.name = check_name(name, "experiment name")
        self._declared = declared = ExperimentConfig(**given) if len(given) > 1 else name
        self._settings = settings = ConnectionSettings.load(**connection)
        self._timeout = timeout
        super().__init__(lambda: ExperimentEngine(declared, Session(settings, "explorer", timeout)))

    def _trainer(self, step: int, given: TrainerOptions) -> Callable[[], TrainerEngine]:
        step, options, settings, timeout = (
            check_step(step),
            consumer_options(**given),
            self._settings,
            self._timeout,
        )
        # It is declared once. If it is deleted later, that should be an error, not undone.
        known = self._engine.link.is_open
        declared = self.name if known else self._declared

        def build() -> TrainerEngine:
            session = Session(settings, "trainer", timeout)
            # The URL has been seen to be right, so silence is an outage to wait out.
            session.answered = known
            return TrainerEngine(declared, session, options, step)

        return build

    def _timed_out(self, dealing: Dealing) -> ReadTimeout:
        return ReadTimeout(f"no episode of {self.name!r} after {self._timeout:g} s: {dealing.reason}")


class _Deals(Iterator[T]):
    """Unlike a generator, this goes on after an error, and several threads may share it."""

    def __init__(self, deal: Callable[[], T]) -> None:
        self._deal = deal

    def __next__(self) -> T:
        try:
            return self._deal()
        except EndOfStream:
            raise StopIteration from None


class _AsyncDeals(AsyncIterator[T]):
    def __init__(self, deal: Callable[[], Awaitable[T]]) -> None:
        self._deal = deal

    async def __anext__(self) -> T:
        try:
            return await self._deal()
        except EndOfStream:
            raise StopAsyncIteration from None


class Experiment(_Experiment, BlockingClient[ExperimentEngine]):
    """A whole run: its tasks, its pace and its versions. Closing it gives back the episodes that are open."""

    config = blocking(ExperimentEngine.config)
    update = blocking(ExperimentEngine.update)
    end = blocking(ExperimentEngine.end)
    rollback = blocking(ExperimentEngine.rollback)
    reward = blocking(ExperimentEngine.reward)
    version = blocking(ExperimentEngine.version)
    evaluations = blocking(ExperimentEngine.evaluations)
    history = blocking(ExperimentEngine.history)
    check_key = blocking(ExperimentEngine.check_key)
    renew = blocking(ExperimentEngine.renew)
    finish = blocking(ExperimentEngine.finish)
    fail = blocking(ExperimentEngine.fail)

    def episodes(self, sources: Sources = None, lease: float = 60.0) -> Iterator[Episode]:
        """Lease one episode at a time, until the experiment ends.

        Args:
            sources: Only episodes of these.
            lease: Seconds of silence after which this process counts as dead, and its attempts fail.
        """
        wish = Wish.of(sources, lease, whole=False)
        return _Deals(lambda: self._next(wish, Episode))

    def jobs(self, sources: Sources = None, lease: float = 60.0) -> Iterator[Job]:
        """Like `episodes`, with all the unfinished ones of a group at a time."""
        wish = Wish.of(sources, lease, whole=True)
        return _Deals(lambda: self._next(wish, Job))

    def deal(self, sources: Sources = None, lease: float = 60.0, wait: float = 0.0) -> Episode | None:
        """Lease an episode for another process, which must `renew` it. None after `wait` seconds."""
        dealing = Dealing(self._engine.dealer, Wish.of(sources, lease, whole=False, renewed=False))
        hand = self._wait(dealing, Deadline(wait))
        return None if hand is None else Episode(self, self._engine.ender, hand)

    def _next(self, wish: Wish, kind: Callable[[object, Ender, Hand], T]) -> T:
        dealing = Dealing(self._engine.dealer, wish)
        if (hand := self._wait(dealing, Deadline(self._timeout))) is None:
            raise self._timed_out(dealing)
        return kind(self, self._engine.ender, hand)

    @staticmethod
    def _wait(dealing: Dealing, patience: Deadline) -> Hand | None:
        try:
            return run_blocking(dealing.wait(patience))
        except BaseException:
            run_blocking(dealing.cancel())
            raise

    def begin_call(
        self, key: str, body: bytes, *, idempotency_key: str | None = None, retry: bool = False
    ) -> ModelCall | None:
        """For a gateway: note a model call of the attempt with this key. None if no open one has it.

        It is an earlier call again if it has the same `idempotency_key` and `body`, or, without such a key,
        if it is a `retry`: then of the attempt's latest call with that body.
        """
        begun = run_blocking(calls.begin(self._engine.link, key, body, idempotency_key, retry=retry))
        return None if begun is None else ModelCall(self, begun)

    def trainer(self, step: int = 0, **options: Unpack[TrainerOptions]) -> Trainer:
        """Become the trainer, which fences any earlier one, and go on with the batches after `step`.

        Args:
            dp_rank: With `dp_size` and `launch`. By default the ranks are those of `torch.distributed`.
            launch: The same text on all ranks, and a new one at each start of the job.
            process_group: The data-parallel ranks, if they are not all of `torch.distributed`.
            prefetch: How many batches to select and download ahead.
            fields: Download only these tensors and structures.
            tensors: "torch" or "numpy". Default: torch if it is installed.
        """
        return Trainer(self._trainer(step, options))


class AsyncExperiment(_Experiment, AsyncClient[ExperimentEngine]):
    """`Experiment` for asyncio."""

    config = awaitable(ExperimentEngine.config)
    update = awaitable(ExperimentEngine.update)
    end = awaitable(ExperimentEngine.end)
    rollback = awaitable(ExperimentEngine.rollback)
    reward = awaitable(ExperimentEngine.reward)
    version = awaitable(ExperimentEngine.version)
    evaluations = awaitable(ExperimentEngine.evaluations)
    history = awaitable(ExperimentEngine.history)
    check_key = awaitable(ExperimentEngine.check_key)
    renew = awaitable(ExperimentEngine.renew)
    finish = awaitable(ExperimentEngine.finish)
    fail = awaitable(ExperimentEngine.fail)

    def episodes(self, sources: Sources = None, lease: float = 60.0) -> AsyncIterator[AsyncEpisode]:
        """As `Experiment.episodes`. Cancelling a wait for the next one loses nothing."""
        wish = Wish.of(sources, lease, whole=False)
        return _AsyncDeals(lambda: self._next(wish, AsyncEpisode))

    def jobs(self, sources: Sources = None, lease: float = 60.0) -> AsyncIterator[AsyncJob]:
        """As `Experiment.jobs`."""
        wish = Wish.of(sources, lease, whole=True)
        return _AsyncDeals(lambda: self._next(wish, AsyncJob))

    async def deal(
        self, sources: Sources = None, lease: float = 60.0, wait: float = 0.0
    ) -> AsyncEpisode | None:
        """As `Experiment.deal`."""
        dealing = Dealing(self._engine.dealer, Wish.of(sources, lease, whole=False, renewed=False))
        hand = await self._wait(dealing, Deadline(wait))
        return None if hand is None else AsyncEpisode(self, self._engine.ender, hand)

    async def _next(self, wish: Wish, kind: Callable[[object, Ender, Hand], T]) -> T:
        dealing = Dealing(self._engine.dealer, wish)
        if (hand := await self._wait(dealing, Deadline(self._timeout))) is None:
            raise self._timed_out(dealing)
        return kind(self, self._engine.ender, hand)

    @staticmethod
    async def _wait(dealing: Dealing, patience: Deadline) -> Hand | None:
        try:
            return await run_async(dealing.wait(patience))
        except BaseException:
            await run_async(dealing.cancel())
            raise

    async def begin_call(
        self, key: str, body: bytes, *, idempotency_key: str | None = None, retry: bool = False
    ) -> AsyncModelCall | None:
        """As `Experiment.begin_call`."""
        begun = await run_async(calls.begin(self._engine.link, key, body, idempotency_key, retry=retry))
        return None if begun is None else AsyncModelCall(self, begun)

    def trainer(self, step: int = 0, **options: Unpack[TrainerOptions]) -> AsyncTrainer:
        """As `Experiment.trainer`. Enter it with `async with`."""
        return AsyncTrainer(self._trainer(step, options))
