"""Puts rollq's readers and writer into Trinity-RFT, in each process that loads the plugin."""

import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import trinity
from trinity.buffer.pipelines import experience_pipeline
from trinity.buffer.reader import READER

from rollq.integrations.seams import require

STORAGE_TYPE = "rollq"
SERIES = "0.6"
_SEAMS = {
    "trinity.buffer.pipelines.experience_pipeline:get_buffer_writer": "config",
    "trinity.buffer.pipelines.experience_pipeline:ExperiencePipeline.__init__": "self config",
    "trinity.buffer.reader.file_reader:_DatasetFileReader._convert_batch": "self samples indices",
    "trinity.buffer.reader.file_reader:_DatasetFileReader._init_formatter_and_dataset": "self config",
    "trinity.buffer.reader.file_reader:_HFBatchReader": "dataset name default_batch_size",
    "trinity.algorithm.sample_strategy.sample_strategy:SampleStrategy.sample": "self step",
    "trinity.trainer.trainer:SAMPLE_STRATEGY": "",
}


@functools.cache
def install() -> None:
    """Trinity-RFT runs a plugin several times in one process; only the first call does anything."""
    try:
        require(trinity, SERIES, _SEAMS)
    except ImportError as error:
        # A plugin's failure is only logged. So the error waits for a job that asks for rollq, and ends it.
        refuse = functools.partial(_refuse, error)
        _add_storage_type(refuse, refuse)
        raise
    from rollq.integrations.trinity.data_sets import DataSetReader
    from rollq.integrations.trinity.rollouts import RolloutReader, RolloutWriter

    _add_storage_type(
        lambda config: (RolloutReader if config.schema_type == "experience" else DataSetReader)(config),
        RolloutWriter,
    )
    _tell_readers_the_step()


def _refuse(error: ImportError, *_: Any) -> NoReturn:
    raise error


def _add_storage_type(reader: Callable[[Any], Any], writer: Callable[[Any, str], Any]) -> None:
    READER.register_module(STORAGE_TYPE, reader, force=True)
    # Writers have no registry.
    stock = experience_pipeline.get_buffer_writer

    def get_buffer_writer(config: Any) -> Any:
        if config.storage_type != STORAGE_TYPE:
            return stock(config)
        # Explorers number their steps alike, and only the calling pipeline knows whose it is.
        caller: Any = sys._getframe(1).f_locals.get("self")
        known = isinstance(caller, experience_pipeline.ExperiencePipeline)
        return writer(config, caller.config.explorer.name if known else "explorer")

    experience_pipeline.get_buffer_writer = get_buffer_writer


def _tell_readers_the_step() -> None:
    """A sample strategy is told the training step, but does not pass it on to its readers."""
    from trinity.trainer import trainer

    from rollq.integrations.trinity.steps import announcing

    registry = trainer.SAMPLE_STRATEGY

    def create(name: str, **arguments: Any) -> Any:
        strategy = registry.get(name)(**arguments)
        strategy.sample = announcing(strategy.sample)
        return strategy

    # Ray has looked up the actor's methods by now, so patching `Trainer` itself would have no effect.
    trainer.SAMPLE_STRATEGY = SimpleNamespace(get=lambda name: functools.partial(create, name))
