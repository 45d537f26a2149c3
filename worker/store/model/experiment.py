"""What is stored of an experiment beyond its buffer. No I/O.

Those stored as arrays may only gain fields at their end, with defaults.
"""

from typing import Literal

from msgspec import Struct, field
from sqlalchemy import literal_column

from rollq.worker.store.model.rows import Packed, Row, Small, table
from rollq.worker.store.model.schema import partial


@table("versions", "buffer_id number")
class Version(Row):
    number: int
    """Counts what was published, whatever the steps."""
    id: str
    step: int
    weights: str | None
    published_at: float
    revoked: bool = False


class Pass(Struct, array_like=True):
    """One way through the positions that a task buffer had when it began."""

    buffer_id: int
    low: int
    size: int
    seed: int | None
    visited: int = 0
    dealt: int = 0

    @property
    def is_over(self) -> bool:
        return self.visited >= self.size


class Way(Struct, omit_defaults=True):
    """How far a source has come through its tasks."""

    epoch: int = 0
    current: Pass | None = None
    again: int = 0
    """How many of its jobs wait to be dealt anew."""

    def has_run_out(self, epochs: int | None) -> bool:
        done = self.epoch + (self.current is not None and self.current.is_over and self.current.dealt > 0)
        return epochs is not None and done >= epochs and not self.again


class Start(Struct, array_like=True):
    """Where the trainer's latest start began."""

    epoch: int
    step: int
    number: int
    first_version: int
    published: int = -1
    """The highest step that it has published."""


class Undoing(Struct, array_like=True):
    """A rollback that has steps left to take."""

    step: int
    first_batch: int
    after_job: int = 0


class Outage(Struct, array_like=True):
    probe: str | None = None
    """The one attempt that is open to find out whether it is over."""
    next_at: float = 0.0
    pause: float = 0.0


class Counts(Struct, omit_defaults=True):
    open_jobs: int = 0
    waiting_jobs: int = 0
    """Those of them with episodes to deal."""
    finished_episodes: int = 0
    failed_attempts: int = 0
    cancelled_attempts: int = 0
    failed_groups: int = 0
    constant_groups: int = 0
    jobs: int = 0
    versions: int = 0
    evaluations: int = 0
    rollbacks: int = 0


class Experiment(Struct, omit_defaults=True):
    """A column of its buffer's row, so every transaction has it."""

    settings: str
    """Those that are not the buffer's, as JSON."""
    ways: dict[str, Way]
    counts: Counts = field(default_factory=Counts)
    ended: bool = False
    latest: Version | None = None
    last_revoked: int = 0
    evaluating: list[int] = field(default_factory=list)
    """The evaluations that have tasks left to deal."""

    start: Start | None = None
    saved: list[tuple[int, int]] = field(default_factory=list)
    """The last saved steps, each with the number of the batch that follows it."""
    rolled_back_to: int | None = None
    """Until the next trainer starts."""
    suspect: tuple[int, int] | None = None
    """Checkpoints after the first of these steps, up to the second, are from before a rollback."""
    undoing: Undoing | None = None

    failed_in_a_row: int = 0
    last_failure: str | None = None
    outage: Outage | None = None


class Journal(Struct, array_like=True, frozen=True, omit_defaults=True, gc=False):
    """How much of an episode is stored as turns."""

    entries: int = 0
    turns: int = 0
    size: int = 0
    newest: int = 0
    """The highest step that any of them may have come from."""


class Status:
    WAITING = 0
    OPEN = 1
    SEALED = 2
    """It takes no more turns, and is being finished."""
    FINISHED = 3
    GIVEN_UP = 4


class Episode(Struct, array_like=True, omit_defaults=True, gc=False):
    status: int = Status.WAITING
    failures: int = 0
    saved: Journal = Journal()
    stored: Journal = Journal()

    # The rest is of its latest attempt, unless that has failed.
    ticket: str = ""
    key: bytes = b""
    key_index: int = 0
    """Which of its deal's keys that is."""
    version: int = 0
    step: int = 0
    latest_version: int = 0
    """The number of the last one that had been published when it was dealt."""
    dealt_at: float = 0.0
    lease: float = 0.0
    lease_until: float = 0.0
    reward: float | None = None
    """One that came before it finished."""
    calls: int = 0
    has_rows: bool = False

    @property
    def is_open(self) -> bool:
        return self.status in (Status.OPEN, Status.SEALED)


class Stage:
    OPEN = 0
    DONE = 1
    AGAIN = 2
    """Its task is to be dealt anew, as another job."""
    CLOSED = 3


@table(
    "jobs",
    "buffer_id number",
    partial("jobs_open", "buffer_id number", f"stage = {Stage.OPEN}"),
    partial("jobs_waiting", "buffer_id number", "waiting"),
    partial("jobs_again", "buffer_id source since number", f"stage = {Stage.AGAIN}"),
)
class Job(Row):
    """A task that has been dealt, and the episodes of its group."""

    number: int
    source: str
    tasks: str
    tasks_id: int
    position: int
    epoch: int
    evaluation: int | None
    version: int
    """The step that its place is for."""
    since: float
    """When it was made, or last failed."""
    episodes: Packed[list[Episode]]
    stage: Small = Stage.OPEN
    group_id: int | None = None
    """Of its finished episodes."""

    # The rest follows from the episodes, for the indexes.
    newest: int = 0
    waiting: bool = False

    @property
    def slot(self) -> str:
        return f"job:{self.number}"


OPEN_JOBS = Job.own.where(Job.c.stage == literal_column(str(Stage.OPEN)))


@table("turns", "buffer_id job run id")
class Entry(Row):
    """Turns that were stored together: those of a save, or that of a model call."""

    job: int
    run: int
    id: str
    call: int | None = None
    """Its place among its attempt's model calls."""
    body: bytes | None = None
    """The digest of the call's request."""
    number: int | None = None
    """Its place among the episode's entries. None while its call has no answer."""
    upload: str = ""
    marks: bytes = b""
    size: int = 0
    extra_size: int = 0
    """Of the call's reply, or the save's state."""


@table("evaluations", "buffer_id number")
class Evaluation(Row):
    number: int
    version: int
    tasks: str
    source: str
    episodes: int
    way: Pass
    finished: int = 0
    failed: int = 0
    rewarded: int = 0
    reward_sum: float = 0.0
    """These two are of the groups that no longer wait for anything."""
    cancelled: bool = False


@table("failures", "buffer_id number")
class Failure(Row):
    number: int
    attempt: str
    source: str
    task: str
    step: int
    state: Literal["failed", "cancelled"]
    reason: str
    dealt_at: float


@table("rollbacks", "buffer_id number")
class Rollback(Row):
    number: int
    step: int
    at: float
    discarded_groups: int = 0
