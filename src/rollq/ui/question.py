"""What a request from the page says: which buffer, which of its items, and where among them."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator

from rollq.admin.browsing import BatchId, Place, Progress, Search
from rollq.admin.texts import Needle
from rollq.core.checks import Checked, Count, Id, Name, Positive
from rollq.core.errors import InvalidInput
from rollq.core.filters import Bound, Filters, Sort

if TYPE_CHECKING:
    from tokenizers import Tokenizer


class Parameters(Checked):
    """What a request may carry besides filters."""

    name: str = ""
    position: Count = 0
    part: str = ""
    start: Count = 0
    step: Count = 0

    before: Count | None = None
    after: Count | None = None
    key: Bound | None = None
    """The `sort_key` at `before` or `after`."""
    sort: Sort | None = None
    contains: str | None = None

    consumer: Id | None = None
    batch: Positive | None = None
    reader: Name | None = None
    rows: Annotated[list[Positive], BeforeValidator(lambda text: text.split(","))] | None = None


class Question:
    def __init__(self, given: Mapping[str, Any], progress: Progress, tokenizer: "Tokenizer | None") -> None:
        own = Parameters.model_fields
        self.given = asked = Parameters(**{key: value for key, value in given.items() if key in own})
        filters = Filters(**{key: value for key, value in given.items() if key not in own})
        if (asked.consumer is None) != (asked.batch is None):
            raise InvalidInput("a batch is named by both its consumer and its number: consumer=NAME&batch=N")
        batch = BatchId(asked.consumer, asked.batch, asked.reader) if asked.consumer and asked.batch else None
        self.name = asked.name
        needle = Needle(asked.contains, tokenizer) if asked.contains else None
        chosen = filters.model_dump(exclude_none=True)
        self.search = Search(asked.name, chosen, batch, asked.sort, progress, needle)

    @property
    def cursor(self) -> tuple[Place | None, bool]:
        """Where a page of the list starts, and whether it goes backwards. Unsorted, the newest come first."""
        asked = self.given
        if asked.after is not None:
            return (-math.inf if asked.key is None else asked.key, asked.after), False
        if asked.before is not None:
            return (math.inf if asked.key is None else asked.key, asked.before), True
        return None, asked.sort is None
