"""The identity of an experience."""

from dataclasses import dataclass, field

from rollq.items.records import new_suffix


@dataclass
class EID:
    """Which explorer step (`batch`), task, run of that task and step of that run an experience is."""

    batch: int | str = ""
    task: int | str = ""
    run: int = 0
    step: int = 0
    suffix: str = field(default_factory=new_suffix)

    @property
    def uid(self) -> str:
        """Names this experience."""
        return f"{self.batch}/{self.task}/{self.run}/{self.step}/{self.suffix}"

    @property
    def tid(self) -> str:
        """Names its group: every run of one task in one explorer step."""
        return f"{self.batch}/{self.task}"

    @property
    def rid(self) -> str:
        """Names its run."""
        return f"{self.batch}/{self.task}/{self.run}"

    @property
    def sid(self) -> str:
        """Names its step, across the runs of its group."""
        return f"{self.batch}/{self.task}/{self.step}"

    def __str__(self) -> str:
        return self.uid
