"""A text as tokens, and which tokens its characters became."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import groupby
from typing import Any


class Tokenised:
    """Offsets are looked up one at a time, since a list of all would cost as much as tokenising."""

    def __init__(self, backend: Any, text: str, *, like: "tuple[Tokenised, int] | None" = None) -> None:
        """`like` is a text that begins as this one does, and the number of its tokens that are taken over."""
        self.text = text
        self._like: Tokenised | None = like[0] if like else None
        self._taken: int = like[1] if like else 0
        self._shift: int = self._like.span(self._taken)[0] if self._like else 0
        self._encoding = backend.encode(text[self._shift :], add_special_tokens=False)
        self.ids: list[int] = (self._like.ids[: self._taken] if self._like else []) + self._encoding.ids

    def span(self, token: int) -> tuple[int, int]:
        if self._like and token < self._taken:
            return self._like.span(token)
        start, end = self._encoding.token_to_chars(token - self._taken)
        return start + self._shift, end + self._shift

    def between(self, start: int, end: int) -> slice:
        """The tokens that hold any of these characters."""
        tokens = range(len(self.ids))
        first = bisect_left(tokens, start, key=self._start)
        while first and self.span(first - 1)[1] > start:
            first -= 1
        return slice(first, bisect_left(tokens, end, first, key=self._start))

    def _start(self, token: int) -> int:
        return self.span(token)[0]


class Tokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # Going through transformers for each text costs more than tokenising a short one does.
        self._backend = tokenizer.backend_tokenizer
        self._unknown, self._unknown_text = tokenizer.unk_token_id, str(tokenizer.unk_token)
        # A text is split at these before anything else, so that nothing before one affects what follows it.
        self._barriers = {
            number
            for number, token in tokenizer.added_tokens_decoder.items()
            if not (token.normalized or token.single_word or number == self._unknown)
        }

    def encode(self, text: str, *, like: Tokenised | None = None, shared: int = 0) -> Tokenised:
        """The tokens of the whole text. Its first `shared` characters are those of `like`, to save work."""
        backend = self._backend
        if backend.truncation or backend.padding or backend.encode_special_tokens:
            # These stay as the tokenizer's last caller wanted them, until another call sets the defaults.
            self._tokenizer("")
        for token in reversed(range(like.between(shared, shared).start)) if like else ():
            if like and like.ids[token] in self._barriers:
                result = Tokenised(backend, text, like=(like, token))
                if result.ids[token] == like.ids[token]:
                    return result
                break
        return Tokenised(backend, text)

    def unknown(self, tokenised: Tokenised) -> Iterator[tuple[int, int]]:
        """The characters for which there is no token."""
        if self._unknown in tokenised.ids:
            spans = (tokenised.span(at) for at, token in enumerate(tokenised.ids) if token == self._unknown)
            for start, end in spans:
                if tokenised.text[start:end].strip() not in ("", self._unknown_text):
                    yield start, end

    def bracketed(self, tokens: list[int], mask: list[bool]) -> str:
        """The tokens as text, with those of the mask between ⟦ and ⟧."""
        shown, done, count = [], 0, 0
        for masked, run in groupby(mask):
            count += len(list(run))
            # Decoding a run alone would lose the space with which it begins.
            text = self._tokenizer.decode(tokens[:count], clean_up_tokenization_spaces=False)
            shown.append(f"⟦{text[done:]}⟧" if masked else text[done:])
            done = len(text)
        return "".join(shown)
