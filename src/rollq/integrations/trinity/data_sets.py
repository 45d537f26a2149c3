# mypy: allow-subclassing-any
"""Task sets and expert data, which are read as Trinity-RFT reads a file.

Nothing is consumed, and Trinity-RFT's own selectors choose the rows. So epochs, evaluation and a resume
behave as they do with a file, and any number of experiments can share one buffer.
"""

from collections.abc import Iterator
from typing import Any

from trinity.buffer.reader.file_reader import FileReader, _DatasetFileReader, _HFBatchReader
from trinity.buffer.schema import FORMATTER

from rollq import Admin, InvalidInput
from rollq.integrations.trinity.config import connection
from rollq.integrations.trinity.experiences import to_trinity
from rollq.integrations.trinity.steps import Places, training_step

_PAGE = 1000


class _Rows:
    """A buffer in the place of a data set. A row is only a position until `fetch` downloads it."""

    def __init__(self, config: Any) -> None:
        self._name = config.name
        self._admin = Admin(**connection(config))
        self.are_tasks = self._admin.stats(self._name).config.kind == "task"
        listed = self._admin.list_items(self._name, limit=None)
        self._positions = [item.position for item in listed if item.state != "dropped"]

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, key: int | str) -> Any:
        """A row by its index, or a column by its name, which selectors ask for."""
        if isinstance(key, str):
            return [
                (row.raw_task if self.are_tasks else row.info)[key] for row in self.fetch(self._positions)
            ]
        return self._positions[key]

    def fetch(self, positions: list[int]) -> Iterator[Any]:
        for start in range(0, len(positions), _PAGE):
            page = positions[start : start + _PAGE]
            wanted = sorted(set(page))
            found = self._admin.query(self._name, positions=wanted, limit=None)
            if len(found) != len(wanted):
                raise InvalidInput(f"items of the data set {self._name!r} were deleted while it was in use")
            by_position = dict(zip(wanted, found, strict=True))
            yield from (by_position[position] for position in page)


class _Selection(_DatasetFileReader):
    def _init_formatter_and_dataset(self, config: Any) -> tuple[Any, Any]:
        self._rows = _Rows(config)
        dataset = _HFBatchReader(
            self._rows,
            config.name,
            config.batch_size,
            total_epochs=1 if config.is_eval else config.total_epochs,
            total_steps=None if config.is_eval else config.total_steps,
            offset=config.index,
            drop_last=not config.is_eval,
            enable_progress_bar=config.enable_progress_bar,
        )
        return FORMATTER.get("task")(config) if self._rows.are_tasks else None, dataset

    def _convert_batch(self, samples: list[int], indices: list[int]) -> list[Any]:
        rows = self._rows.fetch(samples)
        if not self._rows.are_tasks:
            return [to_trinity(row) for row in rows]
        tasks = [self.formatter.format(row.raw_task) for row in rows]
        # The last batch of an evaluation may be shorter than its indices.
        for task, index in zip(tasks, indices, strict=False):
            task.index["index"] = int(index)
        return tasks


class DataSetReader(FileReader):
    """It is a `FileReader` because the scheduler of several task sets takes nothing else."""

    def __init__(self, config: Any) -> None:
        self.reader = _Selection(config)
        self._places = Places(config.batch_size)
        self._aligned = False

    async def read(self, batch_size: int | None = None, **_: Any) -> list[Any]:
        step = training_step.get()
        if step is not None and not self._aligned:
            self._align(step - 1)
        batch: list[Any] = await super().read(batch_size)
        if step is not None:
            self._places.note(step, self._index)
        return batch

    @property
    def _index(self) -> int:
        return int(self.reader.state_dict()["current_index"])

    def _align(self, trained: int) -> None:
        if self._places.marks:
            self.reader.load_state_dict(
                self.reader.state_dict() | {"current_index": self._places.after(trained)}
            )
        self._places.note(trained, self._index)
        self._aligned = True

    def state_dict(self) -> dict[str, Any]:
        return {**self.reader.state_dict(), "places": list(self._places.marks)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.reader.load_state_dict(state_dict)
        self._places = Places(self.reader.read_batch_size, state_dict.get("places"))
        self._aligned = False
