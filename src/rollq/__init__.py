"""rollq: a durable experience buffer for reinforcement learning of language models."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollq.admin.admin import Admin as Admin
    from rollq.admin.admin import AsyncAdmin as AsyncAdmin
    from rollq.admin.reports import ConsumerStats as ConsumerStats
    from rollq.admin.reports import ItemInfo as ItemInfo
    from rollq.admin.reports import SetAside as SetAside
    from rollq.admin.reports import Stats as Stats
    from rollq.consumers.batch import AsyncBatch as AsyncBatch
    from rollq.consumers.batch import Batch as Batch
    from rollq.consumers.collation import PackedBatch as PackedBatch
    from rollq.consumers.collation import PaddedBatch as PaddedBatch
    from rollq.consumers.collation import collate as collate
    from rollq.consumers.consumer import AsyncConsumer as AsyncConsumer
    from rollq.consumers.consumer import Consumer as Consumer
    from rollq.consumers.dataset import ConsumerDataset as ConsumerDataset
    from rollq.consumers.strategies import AsyncMixSampleStrategy as AsyncMixSampleStrategy
    from rollq.consumers.strategies import AsyncSampleStrategy as AsyncSampleStrategy
    from rollq.consumers.strategies import MixSampleStrategy as MixSampleStrategy
    from rollq.consumers.strategies import SampleStrategy as SampleStrategy
    from rollq.consumers.strategies import create_strategy as create_strategy
    from rollq.core.config import BufferConfig as BufferConfig
    from rollq.core.errors import BufferFull as BufferFull
    from rollq.core.errors import ConfigConflict as ConfigConflict
    from rollq.core.errors import CorruptItem as CorruptItem
    from rollq.core.errors import EndOfStream as EndOfStream
    from rollq.core.errors import InvalidInput as InvalidInput
    from rollq.core.errors import LeaseLost as LeaseLost
    from rollq.core.errors import NotAuthorized as NotAuthorized
    from rollq.core.errors import ReadTimeout as ReadTimeout
    from rollq.core.errors import RollqError as RollqError
    from rollq.core.errors import TooLarge as TooLarge
    from rollq.core.errors import Unavailable as Unavailable
    from rollq.core.errors import UnknownBuffer as UnknownBuffer
    from rollq.data.exporting.export import export as export
    from rollq.data.loading.load import LoadResult as LoadResult
    from rollq.data.loading.load import load as load
    from rollq.items.eid import EID as EID
    from rollq.items.experience import CustomField as CustomField
    from rollq.items.experience import Experience as Experience
    from rollq.items.task import Task as Task
    from rollq.pipeline.operators.base import Operator as Operator
    from rollq.pipeline.operators.base import OperatorError as OperatorError
    from rollq.pipeline.operators.registry import create_operator as create_operator
    from rollq.pipeline.pipeline import AsyncPipeline as AsyncPipeline
    from rollq.pipeline.pipeline import Pipeline as Pipeline
    from rollq.producers.producer import AsyncProducer as AsyncProducer
    from rollq.producers.producer import Producer as Producer
    from rollq.producers.writer import Receipt as Receipt

# Names load on first use, so that the worker and the commands start without torch.
_NAMES = {
    "admin.admin": "Admin AsyncAdmin",
    "admin.reports": "ConsumerStats ItemInfo SetAside Stats",
    "consumers.batch": "AsyncBatch Batch",
    "consumers.collation": "PackedBatch PaddedBatch collate",
    "consumers.consumer": "AsyncConsumer Consumer",
    "consumers.dataset": "ConsumerDataset",
    "consumers.strategies": (
        "AsyncMixSampleStrategy AsyncSampleStrategy MixSampleStrategy SampleStrategy create_strategy"
    ),
    "core.config": "BufferConfig",
    "items.eid": "EID",
    "core.errors": (
        "BufferFull ConfigConflict CorruptItem EndOfStream InvalidInput LeaseLost "
        "NotAuthorized ReadTimeout RollqError TooLarge Unavailable UnknownBuffer"
    ),
    "items.experience": "CustomField Experience",
    "items.task": "Task",
    "data.exporting.export": "export",
    "data.loading.load": "LoadResult load",
    "pipeline.operators.base": "Operator OperatorError",
    "pipeline.pipeline": "AsyncPipeline Pipeline",
    "pipeline.operators.registry": "create_operator",
    "producers.producer": "AsyncProducer Producer",
    "producers.writer": "Receipt",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'rollq' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"rollq.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(_MODULES)
