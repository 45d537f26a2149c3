"""rollq: a durable experience buffer for reinforcement learning of language models."""

import lazy_loader

# The public names are listed in __init__.pyi. Each loads on first use, so that the worker and the commands
# start without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
