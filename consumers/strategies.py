"""Sample strategies: what a trainer calls once a step to get a batch, its metrics and samples to log."""

import math
import time
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, Generic, TypeVar, overload

from rollq.client.fronts import run_async, run_blocking
from rollq.consumers.batch import AsyncBatch, BaseBatch, Batch, Delivery
from rollq.consumers.consumer import AsyncConsumer, BaseConsumer, Consumer
from rollq.consumers.options import Ask, Demand
from rollq.core.checks import brief, check_int, check_number, suggest
from rollq.core.errors import InvalidInput
from rollq.transport.flow_control import Default, Timeout

B = TypeVar("B", bound=BaseBatch)
C = TypeVar("C", bound=BaseConsumer)
Sample = tuple[B, dict[str, float], list[dict[str, Any]]]


class _Strategy(Generic[C]):
    def __init__(self, consumer: C, max_staleness: int | None = None) -> None:
        self.consumer = consumer
        self.max_staleness = None if max_staleness is None else check_int(max_staleness, "max_staleness", 0)

    def _floor(self, step: int) -> int | None:
        step = check_int(step, "step")
        return None if self.max_staleness is None else max(step - self.max_staleness, 0)

    async def _prepare(self, step: int, timeout: Timeout) -> list[Delivery]:
        engine = self.consumer._engine
        return [await engine.prepare(Ask(engine.options.demand(), self._floor(step), step), timeout)]

    async def _state_dict(self) -> dict[str, Any]:
        return await self.consumer._engine.state_dict()

    async def _load_state_dict(self, state: Mapping[str, Any]) -> None:
        await self.consumer._engine.load_state_dict(state)

    def _finish(self, kind: type[B], deliveries: list[Delivery], started: float) -> Sample[B]:
        batch = kind.delivered(deliveries, self)
        rollouts = [item for item in batch if not item.info.get("is_expert")]
        metrics = {"time/read_experience": time.perf_counter() - started, **_version_metrics(rollouts)}
        samples = _extremes(rollouts or list(batch))
        if not all([delivery.take() for delivery in deliveries]):  # noqa: C419 (every one must be taken)
            raise InvalidInput("a strategy serves one caller at a time")
        return batch, metrics, samples


class _Mix(_Strategy[C]):
    def __init__(
        self,
        consumer: C,
        expert_consumer: C,
        *,
        expert_data_ratio: float = 0.5,
        batch_size: int | None = None,
        max_staleness: int | None = None,
    ) -> None:
        super().__init__(consumer, max_staleness)
        self.expert_consumer = expert_consumer
        ratio = check_number(expert_data_ratio, "expert_data_ratio")
        if not 0 <= ratio <= 1:
            raise InvalidInput(f"expert_data_ratio must be from 0 to 1, not {ratio}")
        if expert_consumer is consumer:
            raise InvalidInput("expert data needs a consumer of its own")
        total = consumer._engine.options.demand(batch_size)
        if total.unit != "items":
            raise InvalidInput("a mix is counted in items: give it a batch_size")
        # In floating point 0.07 * 100 is just above 7, and would round up to 8.
        self._experts = math.ceil(Fraction(ratio).limit_denominator(10**9) * total.size)
        self._rollouts = total.size - self._experts
        for source, size in ((consumer, self._rollouts), (expert_consumer, self._experts)):
            if size:
                source._engine.options.demand(size)

    async def _prepare(self, step: int, timeout: Timeout) -> list[Delivery]:
        # A half that is prepared but not taken stays with its consumer, even if the other times out.
        halves = (
            (self.consumer, Ask(Demand("items", self._rollouts), self._floor(step), step)),
            (self.expert_consumer, Ask(Demand("items", self._experts))),
        )
        deliveries = []
        for consumer, ask in halves:
            if ask.demand.size:
                deliveries.append(await consumer._engine.prepare(ask, timeout))
                for experience in deliveries[-1].items.result():
                    experience.info["is_expert"] = consumer is self.expert_consumer
        return deliveries

    async def _state_dict(self) -> dict[str, Any]:
        return {
            "rollouts": await super()._state_dict(),
            "experts": await self.expert_consumer._engine.state_dict(),
        }

    async def _load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or state.keys() != {"rollouts", "experts"}:
            raise InvalidInput("state must be what a mix strategy's state_dict() returned")
        await super()._load_state_dict(state["rollouts"])
        await self.expert_consumer._engine.load_state_dict(state["experts"])


def _version_metrics(experiences: list[Any]) -> dict[str, float]:
    versions = [float(experience.info.get("model_version") or 0) for experience in experiences]
    if not versions:
        return {}
    return {
        "sample/model_version/min": min(versions),
        "sample/model_version/max": max(versions),
        "sample/model_version/mean": sum(versions) / len(versions),
    }


def _extremes(experiences: list[Any]) -> list[dict[str, Any]]:
    """The experiences with the lowest and the highest reward, or any one if none has a reward."""
    rewarded = sorted(
        (one for one in experiences if one.reward is not None and not math.isnan(one.reward)),
        key=lambda one: one.reward,
    )
    chosen = [rewarded[0], rewarded[-1]] if len(rewarded) > 1 else (rewarded or experiences)[:1]
    return [
        {"prompt": one.prompt_text, "response": one.response_text, "reward": one.reward} for one in chosen
    ]


class SampleStrategy(_Strategy[Consumer]):
    """Reads one batch a step, refusing rollouts more than `max_staleness` model versions old.

    The step is the trainer's model version, which a buffer with a `pace` goes by.
    """

    def sample(self, step: int, *, timeout: Timeout = Default.TIMEOUT) -> Sample[Batch]:
        """Return the batch, metrics about it, and its lowest- and highest-reward samples."""
        started = time.perf_counter()
        return self._finish(Batch, run_blocking(self._prepare(step, timeout)), started)

    def state_dict(self) -> dict[str, Any]:
        return run_blocking(self._state_dict())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        run_blocking(self._load_state_dict(state))


class AsyncSampleStrategy(_Strategy[AsyncConsumer]):
    """`SampleStrategy` for asyncio."""

    async def sample(self, step: int, *, timeout: Timeout = Default.TIMEOUT) -> Sample[AsyncBatch]:
        """Return the batch, metrics about it, and its lowest- and highest-reward samples."""
        started = time.perf_counter()
        return self._finish(AsyncBatch, await run_async(self._prepare(step, timeout)), started)

    async def state_dict(self) -> dict[str, Any]:
        return await run_async(self._state_dict())

    async def load_state_dict(self, state: Mapping[str, Any]) -> None:
        await run_async(self._load_state_dict(state))


class MixSampleStrategy(_Mix[Consumer], SampleStrategy):
    """Fills a share of each batch, rounded up, with expert data. Rollouts come first in the batch."""


class AsyncMixSampleStrategy(_Mix[AsyncConsumer], AsyncSampleStrategy):
    """`MixSampleStrategy` for asyncio."""


# Each name's blocking and async class, the arguments it needs, and those it also takes.
_STRATEGIES: dict[str, tuple[type[Any], type[Any], set[str], set[str]]] = {
    "default": (SampleStrategy, AsyncSampleStrategy, set(), {"max_staleness"}),
    "staleness_control": (SampleStrategy, AsyncSampleStrategy, set(), {"max_staleness"}),
    "mix": (
        MixSampleStrategy,
        AsyncMixSampleStrategy,
        {"expert_consumer"},
        {"expert_data_ratio", "batch_size", "max_staleness"},
    ),
}


@overload
def create_strategy(name: str, consumer: Consumer, **args: Any) -> SampleStrategy: ...
@overload
def create_strategy(name: str, consumer: AsyncConsumer, **args: Any) -> AsyncSampleStrategy: ...
def create_strategy(name: str, consumer: BaseConsumer, **args: Any) -> Any:
    """Build "default", "staleness_control" or "mix", blocking or async as the consumer is."""
    if name not in _STRATEGIES:
        raise InvalidInput(f"unknown strategy {brief(name)}; {suggest(name, _STRATEGIES)}")
    sync_class, async_class, needed, optional = _STRATEGIES[name]
    for unknown in args.keys() - needed - optional:
        raise InvalidInput(f"strategy {name!r} takes no {unknown!r}; {suggest(unknown, needed | optional)}")
    for missing in needed - args.keys():
        raise InvalidInput(f"strategy {name!r} needs {missing!r}")
    return (async_class if isinstance(consumer, AsyncConsumer) else sync_class)(consumer, **args)
