"""A vision model's processor, which turns each image into tensors and its placeholder into many tokens."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollq.core.errors import InvalidInput
from rollq.data.loading.chat.tokens import Tokenised
from rollq.data.loading.chat.tracing import Piece
from rollq.items.tensors import find_torch

# This many tokens beside an image may merge with what the processor writes there, such as a line break.
_EDGE = 3


class Processed(NamedTuple):
    ids: list[int]
    mask: NDArray[np.bool_]
    inputs: dict[str, Any]

    def inputs_up_to(self, length: int) -> dict[str, Any]:
        """Some inputs, such as `mm_token_type_ids`, have a value for each token."""
        return {
            name: value[:, :length] if value.shape[:2] == (1, len(self.ids)) else value
            for name, value in self.inputs.items()
        }


class Processor:
    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self.template: str | None = processor.chat_template
        if isinstance(self.template, dict):
            self.template = self.template.get("default")
        # Gemma's template writes the token that begins an image, and the others the one that is repeated.
        names = (getattr(processor, name, None) for name in ("image_token", "boi_token"))
        self.placeholders = [str(name) for name in names if name]

    def process(
        self, tokens: Tokenised, mask: NDArray[np.bool_], images: list[Any], pieces: list[Piece]
    ) -> Processed:
        """The processor's own tokens for the text, with the mask carried over. No image is in the mask."""
        start = self._processor.tokenizer.bos_token
        try:
            inputs = dict(
                self._processor(
                    text=[tokens.text],
                    images=[images],
                    add_special_tokens=not (start and tokens.text.startswith(start)),
                    return_tensors="pt" if find_torch() else "np",
                )
            )
        except Exception as error:  # The library passes on the errors of many others.
            raise InvalidInput(f"the processor refuses the row: {error}") from error
        ids = inputs.pop("input_ids")[0].tolist()
        inputs.pop("attention_mask", None)
        moved, spelled, done = np.zeros(len(ids), bool), _spelled(ids), 0
        for first, last in _between_images(tokens, mask, pieces):
            if (found := spelled.find(_spelled(tokens.ids[first:last]), done)) < 0:
                raise InvalidInput("the processor changes the text around the images, so no mask can be made")
            done = found + last - first
            moved[found:done] = mask[first:last]
        return Processed(ids, moved, inputs)

    def shortened(self, text: str) -> str:
        for token in self.placeholders:
            run = f"(?:{re.escape(token)}){{2,}}"
            text = re.sub(run, lambda found: f"{token}*{found[0].count(token)}", text)  # noqa: B023
        return text


def _spelled(ids: list[int]) -> str:
    """As text, a run of tokens can be searched for."""
    return "".join(map(chr, ids))


def _between_images(
    tokens: Tokenised, mask: NDArray[np.bool_], pieces: list[Piece]
) -> Iterator[tuple[int, int]]:
    """The runs of tokens that the processor must leave as they are. They hold the whole mask."""
    images = [tokens.between(piece.start, piece.end) for piece in pieces if piece.kind == "image"]
    starts, ends = [0, *(one.stop for one in images)], [*(one.start for one in images), len(mask)]
    for start, end in zip(starts, ends, strict=True):
        learned = (start + np.flatnonzero(mask[start:end])).tolist()
        first, last = min([start + _EDGE, *learned[:1]]), max([end - _EDGE, *(at + 1 for at in learned[-1:])])
        if first < last:
            yield first, last
