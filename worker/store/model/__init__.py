"""What is stored, what follows from it, and the ledger that keeps the two in step."""

# Each declares tables, and whoever goes through `schema.metadata` must find them all.
from rollq.worker.store.model import entities, experiment, groups  # noqa: F401
