"""`rollq worker` without deduplication, to show that the checker notices. It remembers no request."""

import runpy

from rollq.worker.store.ledger import Ledger

if __name__ == "__main__":
    Ledger.remember = lambda ledger, results, **_: ledger.main._recalled.update(results)
    runpy.run_module("rollq", run_name="__main__")
