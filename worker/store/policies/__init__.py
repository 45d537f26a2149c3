"""What is served first. Each policy is one class, and a buffer's settings choose among them."""

from typing import TYPE_CHECKING

from rollq.worker.store.policies.base import Policy as Policy
from rollq.worker.store.policies.in_order import Fifo, Newest, Shuffle
from rollq.worker.store.policies.paced import Paced
from rollq.worker.store.policies.priority import Priority
from rollq.worker.store.policies.weighted import Weighted

if TYPE_CHECKING:
    from rollq.worker.store.ledger import Ledger

_BY_ORDER: dict[str, type[Policy]] = {
    "fifo": Fifo,
    "newest": Newest,
    "shuffle": Shuffle,
    "priority": Priority,
}


def policy_for(ledger: "Ledger") -> Policy:
    config = ledger.config
    return (Paced if config.pace else Weighted if config.weighted else _BY_ORDER[config.order])(ledger)
