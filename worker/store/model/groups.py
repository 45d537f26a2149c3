"""A group, which is one row of the store, and its members. No I/O.

Records and members are stored as arrays, so they may only gain fields at their end, with defaults.
"""

import functools
from typing import NamedTuple

from msgspec import Struct

from rollq.core.filters import State
from rollq.core.limits import MIN_INT
from rollq.worker.store.model.formats import Late
from rollq.worker.store.model.rows import Packed, Row, Small, table
from rollq.worker.store.model.schema import partial


class Lane:
    """Which index a group is in. Each query walks one lane, so history never gets in its way."""

    QUEUE = 0
    HELD = 1
    SUSPENDED = 2
    """Its weight is 0, so it is never drawn."""
    KEPT = 3
    """Used up or dropped, but in a batch that is unacknowledged or behind a checkpoint."""
    SPENT = 4


class Hold:
    NONE = 0
    ASSEMBLING = 1
    AWAITING_FIELDS = 2


# Reasons for a drop that take an item out of recorded batches too.
WITHDRAWN = ("discarded", "rejected")
# Reasons that are facts about the item. Any other concerns one reader only.
DROPPED_FOR_ALL = (*WITHDRAWN, "repeated_run")


class Record(Struct, array_like=True, omit_defaults=True, gc=False):
    """The bytes of one member, or of several that were written together."""

    first: int
    """The position of its first member."""
    write: int
    """The first position of its write."""
    written_at: float
    upload: str
    first_piece: int
    stored: int
    fields: str | None
    """The names that its members were written with, one a line. None until something needs to know."""
    members: int = 1
    layout: bytes | None = None
    place: bytes | None = None
    """Where it is in the payload store, unless it is in pieces."""
    groups: tuple[int, ...] = ()
    """The groups that have it, if its members went to several. Its bytes go with the last of them."""


class Member(Struct, array_like=True, omit_defaults=True, gc=False):
    """An item's facts, and then its standing with one reader."""

    position: int
    record: int
    """An index into its group's records."""
    rank: int
    """Its number within that record."""
    size: int
    tokens: int
    version: int
    newest: int
    """The model version of its newest token. `version` is that of its oldest."""
    run: int
    step: int
    suffix: str
    fields: str | None
    """The names that it was written with, if they are not its record's."""

    score: float
    reward: float | None
    reward_was_late: bool = False
    priority: float | None = None
    """One that was given after the write."""
    late: tuple[Late, ...] = ()

    lane: int = Lane.QUEUE
    uses: int = 0
    used_at: float | None = None
    flights: int = 0
    """How many unacknowledged batches hold it."""
    pins: int = 0
    """How many batches keep it from retention."""
    drop_reason: str | None = None
    attempts: int = 0
    resets: int = 0
    owed: tuple[int, ...] = ()
    """Uses that were given back out of turn. They are served again under their numbers."""
    draw: float = 0.0
    drawn_for: int = 0
    """These two belong to the weighted policy."""
    trained: int = 0
    turns: int = 1
    truncated: bool = False
    """These three are told only in an experiment. `trained` counts its tokens in the loss."""

    @property
    def state(self) -> State:
        """Whether one that is ready is also stale depends on who asks."""
        if self.flights:
            return "in_flight"
        if self.lane >= Lane.KEPT:
            return "consumed" if self.drop_reason is None else "dropped"
        return "held" if self.lane else "ready"

    def take_use(self) -> int:
        """Count a use, and return its number: 1 for the first."""
        self.uses += 1
        if not self.owed:
            return self.uses
        first, self.owed = self.owed[0], self.owed[1:]
        return first

    def give_back(self, use: int) -> None:
        owed = {use, *self.owed}
        self.uses -= 1
        while (latest := self.uses + len(owed)) in owed:
            owed.remove(latest)
            self.used_at = None
        self.owed = tuple(sorted(owed))


# What every reader's copy of a member has alike, and the part of that which can change.
FACTS = Member.__struct_fields__[: Member.__struct_fields__.index("lane")]
AMENDABLE = FACTS[FACTS.index("score") :]


# `scope` is a copy of `buffer_id`. Only the secondary indexes have it, so a query that names the buffer
# this way cannot be answered by walking the primary key, whatever the planner's statistics say.
@table(
    "groups",
    "buffer_id id",
    partial("groups_order", "scope sort_key tie", f"lane = {Lane.QUEUE}"),
    partial("groups_cell", "version oldest source buffer_id sort_key tie", f"lane = {Lane.QUEUE}"),
    partial("groups_draw", "scope draw id", "draw IS NOT NULL"),
    partial("groups_cell_draw", "version oldest source buffer_id draw id", "draw IS NOT NULL"),
    partial("groups_queued", "scope id", f"lane = {Lane.QUEUE}"),
    partial("groups_held", "scope id", f"lane = {Lane.HELD}"),
    partial("groups_spent", "scope id", f"lane = {Lane.SPENT}"),
    partial("groups_since", "scope since", f"lane = {Lane.HELD}"),
    partial("groups_handle", "handle scope", "handle IS NOT NULL"),
    owners="buffer_id scope",
)
class Group(Row):
    """The experiences that are compared with each other. An item without a task is a group by itself."""

    id: int
    """The position of its first member."""
    source: str
    task: str
    tid: str
    records: Packed[list[Record]]
    members: Packed[list[Member]]
    """By position."""
    since: float
    """From when its `hold_timeout` counts, or when it stopped being held."""
    hold: Small = Hold.NONE
    planned: bool = True
    """Whether a pace counts on it while it is held."""
    evaluation: int | None = None
    """The one that it answers. The main reader has then used it up as soon as it holds it no longer."""

    # The rest follows from the members, for the indexes.
    lane: Small = Lane.QUEUE
    handle: str | None = None
    """What later runs and rewards find it by."""
    oldest: int = 0
    version: int = 0
    """The newest among the members in the queue, so that a floor passes over groups with nothing above it."""
    newest: int | None = None
    """The newest among the tokens that are not discarded."""
    first_used: float | None = None
    last_used: float | None = None
    """These two are of the members in the queue. The first is None if one of them is unused."""
    sort_key: float = 0.0
    tie: int = 0
    draw: float | None = None
    drawn_for: int = 0

    @property
    def live(self) -> list[Member]:
        return [member for member in self.members if member.drop_reason is None]

    @property
    def strays(self) -> list[int]:
        """The positions that do not follow on from its id without a gap."""
        return [one.position for at, one in enumerate(self.members, self.id) if one.position != at]

    def uid(self, member: Member) -> str:
        return self.tid and f"{self.tid}/{member.run}/{member.step}/{member.suffix}"

    def written_with(self, member: Member) -> frozenset[str]:
        return _names(member.fields or self.records[member.record].fields or "")

    def has(self, member: Member, name: str) -> bool:
        if name == "reward":
            return member.reward is not None
        return name in self.written_with(member) or any(late.name == name for late in member.late)


class Item(NamedTuple):
    group: Group
    member: Member

    @property
    def record(self) -> Record:
        return self.group.records[self.member.record]


@functools.lru_cache(maxsize=256)
def _names(lines: str) -> frozenset[str]:
    return frozenset(lines.splitlines())


def derive(group: Group, most_uses: int | None, *, weighted: bool, rewarded: bool) -> list[Member]:
    """Work out the lanes and versions, which nothing else sets. Returns the members in the queue.

    Every group passes through here whenever it is saved, hence the one plain loop.
    """
    members, held, evaluated = group.members, group.hold, group.evaluation is not None and not group.hold
    queued: list[Member] = []
    used: list[float] = []
    lowest, oldest, newest, version = Lane.SPENT, None, None, MIN_INT
    for member in members:
        dropped = member.drop_reason
        if dropped is None and (oldest is None or member.version < oldest):
            oldest = member.version
        if dropped != "discarded" and (newest is None or member.newest > newest):
            newest = member.newest
        if dropped is not None or member.uses == most_uses or evaluated:
            lane = Lane.KEPT if member.pins else Lane.SPENT
        elif held:
            lane = Lane.HELD
        elif weighted and not member.score:
            lane = Lane.SUSPENDED
        else:
            lane = Lane.QUEUE
            queued.append(member)
            if member.version > version:
                version = member.version
            if member.used_at is not None:
                used.append(member.used_at)
        member.lane = lane
        if lane < lowest:
            lowest = lane
    group.lane, group.newest = lowest, newest
    group.oldest = min([member.version for member in members]) if oldest is None else oldest
    if queued:
        group.version = version
        group.first_used = min(used) if len(used) == len(queued) else None
        group.last_used = max(used) if used else None
    if rewarded or held == Hold.ASSEMBLING:
        group.handle = group.tid if group.task else group.uid(members[0])
    else:
        group.handle = None
    return queued


class Floor(NamedTuple):
    """Which model versions count."""

    version: int = MIN_INT
    by_group: bool = False

    def admits(self, group: Group, member: Member) -> bool:
        return (group.oldest if self.by_group else member.version) >= self.version

    def admits_any(self, group: Group) -> bool:
        return (group.oldest if self.by_group else group.version) >= self.version

    @property
    def bounds(self) -> dict[str, int]:
        """The same for SQL. A group's oldest version is never above a member's, so both always apply."""
        return {"floor": self.version, "group_floor": self.version if self.by_group else MIN_INT}
