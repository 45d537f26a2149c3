"""The requests that concern experiments, as the worker checks them."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PlainValidator, Strict

from rollq.core.checks import Count, Finite, Id, Name, Positive, check_text
from rollq.core.experiment_config import ExperimentConfig
from rollq.core.limits import (
    MAX_EPISODE_BYTES,
    MAX_GROUP_SIZE,
    MAX_PAGE_ITEMS,
    MAX_REASON_BYTES,
    MAX_SOURCES,
    MAX_STATE_BYTES,
    MAX_TURNS,
    MAX_WEIGHTS_BYTES,
    MAX_WRITE_BYTES,
    PIECE_BYTES,
)
from rollq.transport.episodes import TICKET, AttemptId
from rollq.worker.messages import TEXT_KEYS, Change, Join, Lease, Patient, Rank, Request, Settle

_Attempt = Annotated[AttemptId, PlainValidator(AttemptId.parse)]
_Attempts = Annotated[list[_Attempt], Field(default_factory=list, max_length=MAX_PAGE_ITEMS, fail_fast=True)]
_Ticket = Annotated[str, Field(pattern=rf"^{TICKET}$")]
_Digest = Annotated[bytes, Field(min_length=16, max_length=16)]
_Step = Annotated[int, Field(ge=0, le=2**53)]
_Index = Annotated[int, Field(ge=0, le=MAX_WRITE_BYTES // PIECE_BYTES)]
_Part = Literal["turns", "extra"]
_Piece = Annotated[
    tuple[_Part, _Index, Annotated[bytes, Field(min_length=1, max_length=PIECE_BYTES)]], Strict(False)
]


class Declare(Request):
    config: Annotated[ExperimentConfig, TEXT_KEYS]


class AtStep(Change):
    step: _Step


class Deal(Patient):
    ticket: _Ticket
    holder: Id
    keys: Annotated[list[_Digest], Field(min_length=1, max_length=MAX_GROUP_SIZE)]
    whole: bool = False
    """All the episodes of a group that are to be dealt, rather than one."""
    sources: Annotated[list[Id], Field(min_length=1, max_length=MAX_SOURCES)] | None = None
    lease: Lease = 60


class Leases(Request):
    renew: _Attempts
    give_back: Annotated[list[_Ticket | _Attempt], Field(default_factory=list, max_length=MAX_PAGE_ITEMS)]
    """A ticket stands for all that its `deal` was given, or will be."""


class Fail(Change):
    episodes: _Attempts
    reason: Annotated[str, AfterValidator(lambda text: check_text(text, "reason", MAX_REASON_BYTES))]


class Task(Request):
    buffer_id: Count
    position: Positive
    also: Annotated[list[Positive], Field(default_factory=list, max_length=MAX_PAGE_ITEMS, fail_fast=True)]
    """Further ones, as far as they fit."""
    start: Annotated[int, Field(ge=0, le=MAX_WRITE_BYTES)] = 0


class OfEpisode(Request):
    episode: _Attempt


class Reward(OfEpisode):
    reward: Finite


class Key(OfEpisode):
    key: _Digest


class BeginCall(Key):
    call: _Ticket
    body: _Digest
    retry: bool = False
    new: bool = False
    """Its id was drawn at random for this request, so it cannot have been answered."""


class Begun(Request):
    """A model call, as `begin_call` has answered it."""

    id: _Ticket
    body: _Digest
    after: Annotated[tuple[_Ticket, _Ticket], Strict(False)] | None = None
    """The id and upload of the last entry whose marks it was told."""


class Stash(OfEpisode):
    upload: _Ticket
    pieces: Annotated[list[_Piece], Field(default_factory=list, max_length=MAX_PAGE_ITEMS, fail_fast=True)]


class Origin(Request):
    """Which weights some turns came from."""

    versions: Annotated[list[Id], Field(default_factory=list, max_length=MAX_PAGE_ITEMS, fail_fast=True)]
    unlabelled: bool = True
    """Some of them do not say."""


class Save(Stash, Origin):
    call: Begun | None = None
    """The model call that this answers. Without one, it is a point for the next attempt to go on from."""
    count: Annotated[int, Field(ge=0, le=MAX_TURNS)]
    marks: Annotated[bytes, Field(max_length=256 * MAX_TURNS)]
    size: Annotated[int, Field(ge=0, le=2 * MAX_EPISODE_BYTES)]
    extra_size: Annotated[int, Field(ge=0, le=MAX_STATE_BYTES)] = 0


class Turns(OfEpisode):
    seal: bool = False


class TurnPieces(OfEpisode):
    pieces: Annotated[
        list[Annotated[tuple[_Ticket, _Part, _Index], Strict(False)]],
        Field(max_length=MAX_PAGE_ITEMS, fail_fast=True),
    ]


class Finished(OfEpisode, Origin):
    trained: Annotated[list[Count], Field(min_length=1, max_length=2 * MAX_TURNS, fail_fast=True)]
    """How many tokens of each of its branches are in the loss."""
    turns: Annotated[list[Count], Field(default_factory=list, max_length=2 * MAX_TURNS, fail_fast=True)]
    """How many each has."""
    truncated: bool = False


class Finish(Request):
    episodes: Annotated[list[Finished], Field(min_length=1, max_length=MAX_GROUP_SIZE, fail_fast=True)]


class FindVersion(Request):
    id: Id


class Resume(Join):
    step: _Step


class Saved(Settle):
    step: _Step


class Announce(Saved, Change):
    weights: (
        Annotated[str, AfterValidator(lambda text: check_text(text, "weights", MAX_WEIGHTS_BYTES))] | None
    ) = None


class Evaluate(Settle):
    tasks: Name
    episodes: Annotated[int, Field(ge=1, le=MAX_GROUP_SIZE)] = 1
    source: Id | None = None
    version: Id | None = None


class Figures(Rank):
    number: Positive
    start: Count = 0


class History(Request):
    of: Literal["versions", "rollbacks", "evaluations", "batches", "failures", "open"]
    after: Count = 0


Reply = dict[str, Any]
