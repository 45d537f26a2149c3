"""What a run covers, and at what size."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.workload import SHAPES

DATABASES = {"sqlite": "rollq, SQLite", "postgresql": "rollq, PostgreSQL"}
FOLDERS = {f"{name}-folder": f"{label} and a folder" for name, label in DATABASES.items()}
BUCKETS = {f"{name}-s3": f"{label} and S3" for name, label in DATABASES.items()}
ROLLQ = {**DATABASES, **FOLDERS, **BUCKETS}
SYSTEMS = {
    **ROLLQ,
    "files": "Bare synced files",
    "trinity-sql": "Trinity-RFT SQL",
    "trinity-embedded": "Trinity-RFT SQL, no server",
    "trinity-queue": "Trinity-RFT queue",
    "transferqueue": "TransferQueue",
    "straw": "straw",
}


@dataclass(frozen=True)
class Options:
    systems: list[str]
    shapes: list[str]
    distributions: list[str]
    repeats: int
    quick: bool
    peers: Path | None
    baseline: Path | None
    workers: list[int]
    shrink: int
    history_items: int
    steady_seconds: int

    @property
    def databases(self) -> list[str]:
        return self.among(*DATABASES)

    def among(self, *systems: str) -> list[str]:
        return [system for system in systems if system in self.systems]

    def size(self, full: int, *, quick: int) -> int:
        return quick if self.quick else full

    def count(self, shape: str) -> int:
        """Whole writes, so that ranks get equal shares."""
        sizes = SHAPES[shape]
        return max(sizes.experiences // self.shrink // sizes.write_size, 1) * sizes.write_size
