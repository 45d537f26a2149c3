"""Putting users' text on a terminal."""

import re

# Control characters, and the marks that reorder the text around them.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, *, keep_newlines: bool = False) -> str:
    """Spell out what a terminal would obey. Wrap the result in `rich.text.Text` to keep markup inert too."""
    return _UNSAFE.sub(lambda m: m[0] if keep_newlines and m[0] == "\n" else ascii(m[0])[1:-1], text)
