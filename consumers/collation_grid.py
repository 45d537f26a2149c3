"""Where the values of each sequence go in a collated tensor."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rollq.items.dtypes import common_dtype
from rollq.items.tensors import torch_dtype


class Span(NamedTuple):
    """The sizes of one sequence."""

    prompt: int
    length: int

    @property
    def response(self) -> int:
        return self.length - self.prompt


class Grid:
    """Each of `rows` lists the spans that share it: one, or steps that extend each other."""

    def __init__(self, spans: Sequence[Span], rows: Sequence[Sequence[int]], *, packed: bool) -> None:
        self.spans, self._rows, self._packed = spans, rows, packed
        prompts = [spans[row[0]].prompt for row in rows]
        self.lengths = [spans[row[-1]].length for row in rows]
        self.prompt_length = max(prompts)
        self._prompts = prompts
        self._response_length = max(map(int.__sub__, self.lengths, prompts))

    def place(self, values: Sequence[Tensor | None], *, whole: bool, padding: int | Tensor = 0) -> Tensor:
        """Put each span's values from the start of its prompt if `whole`, else of its response.

        Where the spans of a row overlap, the earlier one's values stay. It all takes one copy.
        """
        present = telling(values)
        dtype = torch_dtype(common_dtype({value.dtype for value in present}))
        column = self.prompt_length if whole else 0
        width = column + self._response_length
        shape = [sum(self.lengths)] if self._packed else [len(self._rows), width]
        pieces: list[Tensor | int] = []
        filled = start = 0
        for number, row in enumerate(self._rows):
            if not self._packed:
                start = number * width + column - self._prompts[number]
            for index in row:
                value = values[index]
                if value is None or not (size := value.shape[0]):
                    continue
                first = start if whole else start + self.spans[index].prompt
                if first > filled:
                    pieces.append(first - filled)
                elif first < filled:
                    value = value[filled - first :]
                pieces.append(value if value.dtype is dtype else value.to(dtype))
                filled = max(filled, first + size)
            start += self.lengths[number]
        pieces.append(math.prod(shape) - filled)

        gaps, entry = {piece for piece in pieces if isinstance(piece, int)}, present[0].shape[1:]
        blank = torch.as_tensor(padding, device="cpu").to(dtype).expand(max(gaps), *entry).contiguous()
        blanks = {gap: blank[:gap] for gap in gaps}
        joined = torch.cat([blanks[piece] if isinstance(piece, int) else piece for piece in pieces])
        return joined.view(*shape, *entry)

    def cover(self, line: Tensor) -> Tensor:
        """Put the beginning of `line`, which is as long as the longest row, over every row."""
        return self.place([line[: span.length] for span in self.spans], whole=True)


def telling(values: Sequence[Tensor | None]) -> list[Tensor]:
    """The values that show a field's dtype and further dimensions. That of an empty response may not."""
    present = [value for value in values if value is not None]
    return [value for value in present if not value.ndim or value.shape[0]] or present[:1]
