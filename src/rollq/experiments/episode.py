"""`Episode` and `Job`, and their twins for asyncio."""

from collections.abc import Coroutine, Iterable, Mapping
from types import TracebackType
from typing import Any, Generic, Self, TypeVar, Unpack

from rollq.client.fronts import run_async, run_blocking
from rollq.core.errors import InvalidInput
from rollq.experiments.attempts import Ender
from rollq.experiments.branches import turns_of
from rollq.experiments.dealing import Hand
from rollq.experiments.link import Versions, ids_of
from rollq.experiments.outcomes import Outcome
from rollq.experiments.turns import Turn, TurnOptions, check_turn
from rollq.transport.episodes import key_of


class _Dealt:
    def __init__(self, owner: object, ender: Ender, hand: Hand) -> None:
        # An experiment that is garbage-collected gives its episodes back, which must wait until they are too.
        self._owner, self._ender = owner, ender
        self.task, self.source = hand.task, hand.source
        self.version = hand.version
        """The weights to generate with."""
        self.temperature = hand.temperature
        self.evaluation = hand.evaluation
        """Whether it answers an evaluation, and so is never trained on."""

    def __getstate__(self) -> None:
        raise InvalidInput(
            f"{self!r} belongs to the process that was dealt it. Send its task, its id or its key"
        )


class _Episode(_Dealt):
    def __init__(self, owner: object, ender: Ender, hand: Hand, index: int = 0) -> None:
        super().__init__(owner, ender, hand)
        self._attempt, self._secret = hand.attempts[index], hand.secrets[index]
        self.id = self._attempt.id
        """Names this attempt, and is never used again."""
        self.run = self._attempt.identity.run
        """Which of its group's episodes it is."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} of {self.source} at step {self.version.step}>"

    @property
    def key(self) -> str:
        """A secret that is good only for this attempt's model calls through a gateway."""
        self._attempt.shared = True
        return key_of(self.id, self._secret)

    @property
    def turns(self) -> list[Turn]:
        """Those up to an earlier attempt's last save, and then those that `add_turn` was given."""
        return turns_of(self._attempt.deltas)

    @property
    def state(self) -> Any:
        """What the last `save` was given, by this attempt or an earlier one."""
        return self._attempt.state


class Episode(_Episode):
    """One attempt at a task. It stays open until `finish`; leaving its `with` block before that fails it."""

    def add_turn(
        self,
        prompt_ids: Any,
        response_ids: Any,
        logprobs: Any,
        *,
        version: Versions = None,
        **options: Unpack[TurnOptions],
    ) -> None:
        """Add one call of the model, with the tokens that the engine really saw and sampled.

        Args:
            version: The one that sampled it, or its id, or several. Default: any from the episode's on.
            messages: The whole conversation, with the reply last. `tools` go with it.
            routed_experts: A row for each token of the prompt and the response, with or without the last.
            truncated: Whether the response was cut off.
            trainable: Whether the response is in the loss, or that for each of its tokens.
        """
        sample, ids = check_turn(prompt_ids, response_ids, logprobs, **options), ids_of(version)
        if (oldest := self._attempt.link.oldest_if_known(ids, self.version.step)) is None:
            oldest = run_blocking(self._attempt.link.oldest(ids, self.version.step))
        self._attempt.add(sample, ids, oldest)

    def save(self, state: Any = None) -> bool:
        """Store the turns and a value, for the next attempt to go on from. False if this one is lost."""
        return run_blocking(self._attempt.save(state))

    def finish(self, reward: float | None = None, **fields: Any) -> bool:
        """Store an experience for each branch. False if the attempt was lost or cancelled, or had no turn."""
        return run_blocking(self._ender.finish([(self._attempt, Outcome.of(reward, fields))]))

    def fail(self, reason: object) -> bool:
        """Give the attempt up, so that the episode is dealt again. False if it had ended already."""
        return run_blocking(self._ender.fail([self._attempt], reason))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._attempt.ended is None:
            run_blocking(self._ender.leave([self._attempt], error))


class AsyncEpisode(_Episode):
    """`Episode` for asyncio."""

    async def add_turn(
        self,
        prompt_ids: Any,
        response_ids: Any,
        logprobs: Any,
        *,
        version: Versions = None,
        **options: Unpack[TurnOptions],
    ) -> None:
        """As `Episode.add_turn`."""
        sample, ids = check_turn(prompt_ids, response_ids, logprobs, **options), ids_of(version)
        if (oldest := self._attempt.link.oldest_if_known(ids, self.version.step)) is None:
            oldest = await run_async(self._attempt.link.oldest(ids, self.version.step))
        self._attempt.add(sample, ids, oldest)

    async def save(self, state: Any = None) -> bool:
        """As `Episode.save`."""
        return await run_async(self._attempt.save(state))

    async def finish(self, reward: float | None = None, **fields: Any) -> bool:
        """As `Episode.finish`."""
        return await run_async(self._ender.finish([(self._attempt, Outcome.of(reward, fields))]))

    async def fail(self, reason: object) -> bool:
        """As `Episode.fail`."""
        return await run_async(self._ender.fail([self._attempt], reason))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._attempt.ended is None:
            await run_async(self._ender.leave([self._attempt], error))


E = TypeVar("E", Episode, AsyncEpisode)


class _Job(_Dealt, Generic[E]):
    _episode: type[E]

    def __init__(self, owner: object, ender: Ender, hand: Hand) -> None:
        super().__init__(owner, ender, hand)
        self._attempts = hand.attempts
        self.episodes: list[E] = [
            self._episode(owner, ender, hand, index) for index in range(len(hand.attempts))
        ]
        """Those of the group that are not finished, which may be fewer than `group_size`."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self.episodes)} episodes at step {self.version.step}>"

    @property
    def _is_open(self) -> bool:
        return any(attempt.ended is None for attempt in self._attempts)

    def _column(self, name: str, values: Any) -> list[Any]:
        if (
            isinstance(values, str | bytes | Mapping)
            or not isinstance(values, Iterable)
            or getattr(values, "ndim", 1) == 0
        ):
            raise InvalidInput(f"{name} takes one value for each episode, not one {type(values).__name__}")
        if len(column := list(values)) != len(self._attempts):
            raise InvalidInput(
                f"{name} has {len(column)} values, but the job has {len(self._attempts)} episodes"
            )
        return column

    def _finish(self, rewards: Any, fields: Mapping[str, Any]) -> Coroutine[Any, Any, bool]:
        rewards = [None] * len(self._attempts) if rewards is None else self._column("rewards", rewards)
        columns = {name: self._column(name, values) for name, values in fields.items()}
        # What is given for an episode that has ended by a call of its own is not looked at.
        pairs = [
            (attempt, Outcome.of(rewards[index], {name: column[index] for name, column in columns.items()}))
            for index, attempt in enumerate(self._attempts)
            if attempt.ended is None
        ]
        return self._ender.finish(pairs or [(attempt, Outcome(None, {})) for attempt in self._attempts])


class Job(_Job[Episode]):
    """The unfinished episodes of one group, for an engine that samples them together."""

    _episode = Episode

    def finish(self, rewards: Iterable[float | None] | None = None, **fields: Iterable[Any]) -> bool:
        """Finish its open episodes in one call, with a value for each episode. True if all are stored."""
        return run_blocking(self._finish(rewards, fields))

    def fail(self, reason: object) -> bool:
        """Give up its open episodes. False if there were none."""
        return run_blocking(self._ender.fail(self._attempts, reason))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._is_open:
            run_blocking(self._ender.leave(self._attempts, error))


class AsyncJob(_Job[AsyncEpisode]):
    """`Job` for asyncio."""

    _episode = AsyncEpisode

    async def finish(self, rewards: Iterable[float | None] | None = None, **fields: Iterable[Any]) -> bool:
        """As `Job.finish`."""
        return await run_async(self._finish(rewards, fields))

    async def fail(self, reason: object) -> bool:
        """As `Job.fail`."""
        return await run_async(self._ender.fail(self._attempts, reason))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._is_open:
            await run_async(self._ender.leave(self._attempts, error))
