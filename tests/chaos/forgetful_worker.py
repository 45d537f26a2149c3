"""`rollq worker` without deduplication, to show that the checker notices. It remembers no request."""

import runpy

from rollq.worker.store.ledger import Ledger

if __name__ == "__main__":
    Ledger.results = lambda *_: {}
    Ledger.remember = lambda *_, **__: None
    runpy.run_module("rollq", run_name="__main__")
