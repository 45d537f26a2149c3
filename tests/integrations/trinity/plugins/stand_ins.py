"""A plugin that replaces what needs a GPU: the training engine, and the module that imports vLLM."""

import sys
from unittest.mock import MagicMock

from trinity.trainer import trainer

from tests.integrations.trinity.engine import Engine

trainer.get_trainer_wrapper = Engine
sys.modules.setdefault("trinity.common.models.allocator", MagicMock())
