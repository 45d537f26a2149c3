"""Running the code that a page prints."""

import re

from tests.support.processes import ROOT
from tests.support.service import unique


def blocks(text, language="python"):
    return re.findall(rf"(?s)```{language}\n(.*?)```", text)


class Page:
    """A page whose buffers have names of their own, since the service is shared."""

    def __init__(self, name, buffers):
        self.buffers = {buffer: unique(buffer) for buffer in buffers}
        self.text = re.sub(
            rf'(\(\s*|name=|tasks=)"({"|".join(buffers)})"',
            lambda found: f'{found[1]}"{self.buffers[found[2]]}"',
            (ROOT / "docs" / name).read_text(),
        )
        self.names = {}

    def under(self, heading):
        """The blocks of code between this heading and the next."""
        return blocks(re.search(rf"(?s)# {re.escape(heading)}\n(.*?)(\n##|\Z)", self.text)[1])

    def run(self, *code, **names):
        """Run blocks as a reader would who pastes them into one session. `names` are the reader's own."""
        self.names |= names
        for block in code:
            exec(block, self.names)
