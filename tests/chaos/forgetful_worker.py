"""`rollq worker` without deduplication, to show that the checker notices. It remembers no request."""

import runpy

from rollq.worker.store.ledger import Ledger
from rollq.worker.store.model.entities import Result

if __name__ == "__main__":
    save = Ledger.save

    def save_all_but_results(ledger):
        ledger._tracked.pop(Result.table, None)
        save(ledger)

    Ledger.save = save_all_but_results
    runpy.run_module("rollq", run_name="__main__")
