"""Declaring an experiment and changing it."""

import functools
import json

from rollq.core.errors import ConfigConflict, InvalidInput
from rollq.core.experiment_config import ExperimentConfig
from rollq.worker.store.db.statements import Transaction
from rollq.worker.store.experiments import tasks
from rollq.worker.store.ledger import Ledger
from rollq.worker.store.managing import buffers
from rollq.worker.store.model.entities import Buffer, parse_config
from rollq.worker.store.model.experiment import Experiment, Way


@functools.lru_cache(maxsize=256)
def _parse(buffer_json: str, settings: str) -> ExperimentConfig:
    return ExperimentConfig.of(parse_config(buffer_json), json.loads(settings))


def state_of(ledger: Ledger) -> Experiment:
    if (state := ledger.buffer.experiment) is None:
        raise InvalidInput(f"{ledger.label} is not an experiment")
    return state


def config_of(ledger: Ledger) -> ExperimentConfig:
    return _parse(ledger.buffer.config_json, state_of(ledger).settings)


def declare(transaction: Transaction, config: ExperimentConfig) -> Buffer:
    """Create the experiment unless it exists, and return what is stored."""
    for name in set(config.tasks.values()):
        tasks.open_buffer(transaction, name)
    state = Experiment(json.dumps(config.own()), {source: Way() for source in config.tasks})
    buffer = buffers.declare(transaction, config.buffer_config(), state)
    if buffer.experiment is None:
        raise ConfigConflict(
            f"{config.name!r} is the name of a buffer that is not an experiment", fields=["name"]
        )
    return buffer


def update(ledger: Ledger, changes: dict[str, object]) -> None:
    earlier = config_of(ledger)
    config = earlier.changed(changes)
    buffers.update(ledger, config.buffer_config().model_dump())
    state_of(ledger).settings = json.dumps(config.own())
    if earlier.epochs is not None and (config.epochs is None or config.epochs > earlier.epochs):
        reopen(ledger)


def reopen(ledger: Ledger) -> None:
    ledger.buffer.closed = state_of(ledger).ended = False
    ledger.wake()
