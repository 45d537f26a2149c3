"""What the server of `forks` imports once, so that none of its children has to."""

import gc
import importlib

import rollq

for name in ("pytest", "torch._dynamo", "rollq.cli.main", "rollq.worker.process", "rollq.gateway.server"):
    importlib.import_module(name)
for name in rollq.__all__:
    getattr(rollq, name)
# A collection would touch every object, and so copy it into the child.
gc.freeze()
