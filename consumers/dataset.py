"""A consumer as a torch data set."""

import os
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any, NoReturn, Self

from rollq.consumers.batch import Batch
from rollq.consumers.consumer import Consumer
from rollq.core.config import BufferConfig
from rollq.core.errors import EndOfStream, InvalidInput
from rollq.items.tensors import need_torch

need_torch("ConsumerDataset")

# isort: split
from torch import distributed  # noqa: E402
from torch.utils.data import IterableDataset, get_worker_info  # noqa: E402

_NO_WORKERS = (
    "a ConsumerDataset stays in the training process: a DataLoader worker reads ahead, and would acknowledge "
    "batches that were never trained on. Use num_workers=0, and prefetch=N to download in the background"
)


class ConsumerDataset(IterableDataset[Batch]):
    """Yields this rank's share of each batch until the end of the stream.

    Iterate over it directly, or through `DataLoader(dataset, batch_size=None, collate_fn=...)` without
    workers. Asking for a batch acknowledges the one before, as with `Consumer`.
    """

    def __init__(
        self,
        buffer: str | BufferConfig,
        *,
        process_group: "distributed.ProcessGroup | None" = None,
        min_model_version: Callable[[], int] | None = None,
        model_version: Callable[[], int] | None = None,
        **options: Any,
    ) -> None:
        """Other options are those of `Consumer`.

        Args:
            process_group: The data-parallel group, if that is not the whole world. It is consulted on
                first use, unless `dp_rank` and `dp_size` are given.
            min_model_version: Called before each read for its floor.
            model_version: Called before each read for the version of the weights, which a `pace` goes by.
        """
        if ("dp_rank" in options) != ("dp_size" in options):
            raise InvalidInput(
                "give both dp_rank and dp_size, or neither to take them from torch.distributed"
            )
        if "dp_rank" in options and process_group is not None:
            raise InvalidInput("give either process_group or dp_rank and dp_size")
        self._versions = {"min_model_version": min_model_version, "model_version": model_version}
        for name, ask in self._versions.items():
            if ask is not None and not callable(ask):
                raise InvalidInput(f"{name} must be a function, such as lambda: step")
        self._buffer = buffer
        self._group = process_group
        self._options = options
        self._consumer: Consumer | None = None

    @property
    def consumer(self) -> Consumer:
        """The consumer underneath, for `update_priorities` or a sample strategy."""
        if get_worker_info() is not None:
            raise InvalidInput(_NO_WORKERS)
        # Not made earlier, because frameworks often build their data sets before the process group.
        if self._consumer is None:
            self._consumer = Consumer(self._buffer, **self._options, **self._ranks())
        return self._consumer

    def _ranks(self) -> dict[str, Any]:
        if "dp_rank" in self._options:
            return {}
        if distributed.is_available() and distributed.is_initialized():
            group = self._group
            return {"dp_rank": distributed.get_rank(group), "dp_size": distributed.get_world_size(group)}
        # Every process would take itself for the only one, and train on the whole of each batch.
        if os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
            raise InvalidInput(
                "WORLD_SIZE is set, but torch.distributed is not initialised: call init_process_group "
                "before using the data set, or give it dp_rank and dp_size"
            )
        return {}

    def __iter__(self) -> Self:
        # Not a generator, which after one ReadTimeout would look as if the stream had ended.
        return self

    def __next__(self) -> Batch:
        try:
            versions: dict[str, Any] = {name: ask() for name, ask in self._versions.items() if ask}
            return self.consumer.read(**versions)
        except EndOfStream:
            raise StopIteration from None

    def state_dict(self, *, after: int | None = None) -> dict[str, Any]:
        """The place after the last batch that was yielded, or batch `after`. It is the same on all ranks."""
        return self.consumer.state_dict(after=after)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to a saved place. Call it on every rank."""
        self.consumer.load_state_dict(state)

    def close(self) -> None:
        """Finish normally, which acknowledges the last batch."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._consumer is not None:
            self._consumer.__exit__(kind, error, traceback)

    def __getstate__(self) -> NoReturn:
        # This is how a DataLoader sends a data set to workers that it spawns.
        raise InvalidInput(_NO_WORKERS)
