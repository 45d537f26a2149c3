"""The settings of an experiment, and the buffer that they amount to."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from rollq.core.advantages import Rule, advantage_rule
from rollq.core.checks import Checked, Count, FieldName, Finite, Id, Int64, Name, Positive, Seconds, suggest
from rollq.core.config import BufferConfig, Pace
from rollq.core.errors import ConfigConflict, InvalidInput
from rollq.core.limits import MAX_BATCH_ITEMS, MAX_GROUP_SIZE, MAX_SOURCES

TRAINER = "trainer"
"""The name of the consumer that an experiment's trainer is."""
CHANGEABLE = (
    *("mix", "groups_per_step", "max_staleness", "epochs"),
    *("hold_timeout", "retention_bytes", "retention_seconds"),
)
# The other settings are the buffer's, and are stored only there.
OWN = ("tasks", "epochs", "seed", "advantage_fn", "drop_constant_groups", "max_attempts", "temperature")


def _checked_rule(spec: Any) -> Any:
    if spec is not None:
        advantage_rule(spec)
    return spec


class ExperimentConfig(Checked):
    """docs/reference.md describes each setting."""

    name: Name
    tasks: Annotated[
        dict[Id, Name],
        BeforeValidator(lambda tasks: {tasks: tasks} if isinstance(tasks, str) else tasks),
        Field(min_length=1, max_length=MAX_SOURCES),
    ] = Field(description="A task buffer, or one for each source, such as math=sums,code=leet.")
    mix: dict[Id, float] | None = Field(
        None, description="The sources' shares, such as math=2,code=1; none for equal ones."
    )
    group_size: Annotated[int, Field(ge=1, le=MAX_GROUP_SIZE)] = Field(description="Episodes for each task.")
    groups_per_step: Annotated[int, Field(ge=1, le=MAX_BATCH_ITEMS)] = Field(
        description="Groups in each batch."
    )
    max_staleness: Annotated[int, Field(ge=0, le=1_000_000)] = Field(
        2, description="By how many steps a group may trail the trainer."
    )
    epochs: Positive | None = Field(1, description="Passes over the tasks; none for endless.")
    seed: Int64 | None = Field(0, description="Of each pass's shuffle; none keeps the tasks' order.")
    advantage_fn: Annotated[Any, AfterValidator(_checked_rule)] = Field(
        "grpo", description="grpo, rloo, reinforce, opmd, asymre, rec or none."
    )
    drop_constant_groups: bool = Field(False, description="Drop a group whose rewards are all equal.")
    requires: tuple[FieldName, ...] = Field(
        (), description="Fields beside the reward to wait for, such as a,b."
    )
    max_attempts: Positive = Field(3, description="For each episode.")
    temperature: Annotated[Finite, Field(gt=0)] = Field(
        1.0, description="What explorers and gateways sample at."
    )
    hold_timeout: Annotated[Seconds, Field(gt=0)] = Field(
        BufferConfig.model_fields["hold_timeout"].default,
        description="Seconds for an attempt, and for a group's rewards and fields.",
    )
    retention_bytes: Count | None = Field(
        None, description="Delete used items beyond this size, such as 50GiB, or none."
    )
    retention_seconds: Seconds | None = Field(None, description="Delete used items beyond this age, or none.")

    if TYPE_CHECKING:

        def __init__(self, /, **fields: Any) -> None: ...

    @model_validator(mode="after")
    def _refuse_impossible_combinations(self) -> Self:
        for source in sorted((self.mix or {}).keys() - self.tasks.keys()):
            raise ValueError(f"the mix has {source!r}, which has no tasks; {suggest(source, self.tasks)}")
        if self.name in self.tasks.values():
            raise ValueError(
                f"an experiment is a buffer too, so its name cannot be that of its tasks, {self.name!r}"
            )
        if self.drop_constant_groups and self.group_size == 1:
            raise ValueError("drop_constant_groups would drop every group with group_size=1")
        if (episodes := self.group_size * self.groups_per_step) > MAX_BATCH_ITEMS:
            raise ValueError(f"a step would have {episodes} episodes; the limit is {MAX_BATCH_ITEMS}")
        self.buffer_config()
        return self

    @property
    def rule(self) -> Rule | None:
        return None if self.advantage_fn is None else advantage_rule(self.advantage_fn)

    def buffer_config(self) -> BufferConfig:
        return BufferConfig(
            name=self.name,
            pace=Pace(groups_per_version=self.groups_per_step, max_staleness=self.max_staleness),
            mix=dict.fromkeys(self.tasks, 1.0) if self.mix is None else self.mix,
            group_size=self.group_size,
            require_reward=True,
            requires=tuple(sorted(set(self.requires) - {"reward"})),
            hold_timeout=self.hold_timeout,
            retention_bytes=self.retention_bytes,
            retention_seconds=self.retention_seconds,
            # An episode's limit applies turn by turn, before the work is done.
            max_experience_bytes=0,
        )

    def own(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in OWN}

    @classmethod
    def of(cls, buffer: BufferConfig, own: Mapping[str, Any]) -> "ExperimentConfig":
        """The inverse of `buffer_config` and `own`."""
        if buffer.pace is None or buffer.mix is None:
            raise InvalidInput(f"{buffer.name!r} is an experiment, which needs its pace and its mix")
        shared = (
            "name",
            "mix",
            "group_size",
            "requires",
            "hold_timeout",
            "retention_bytes",
            "retention_seconds",
        )
        return cls(
            groups_per_step=buffer.pace.groups_per_version,
            max_staleness=buffer.pace.max_staleness,
            **{name: getattr(buffer, name) for name in shared},
            **own,
        )

    def changed(self, changes: Mapping[str, Any]) -> "ExperimentConfig":
        if fixed := sorted((changes.keys() & type(self).model_fields.keys()) - set(CHANGEABLE)):
            raise ConfigConflict(
                f"{', '.join(fixed)} cannot change in a running experiment; only {', '.join(CHANGEABLE)} can",
                fields=fixed,
            )
        return ExperimentConfig(**dict(self) | dict(changes))

    def compare(self, wanted: "ExperimentConfig") -> list[str]:
        """Describe the changeable settings in which `wanted` differs; raise if it differs in another."""
        wanted = self.of(wanted.buffer_config(), wanted.own())
        differences = {
            name: f"{name} is {getattr(self, name)!r}, not {value!r}"
            for name, value in wanted
            if (self.rule != wanted.rule if name == "advantage_fn" else value != getattr(self, name))
        }
        if fixed := [name for name in differences if name not in CHANGEABLE]:
            raise ConfigConflict(
                f"experiment {self.name!r} exists with other settings: "
                + "; ".join(differences[name] for name in fixed)
                + ". These are fixed at creation: choose a new name",
                fields=fixed,
            )
        return list(differences.values())
