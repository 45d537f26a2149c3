"""Peak resident memory of the worker and the clients while one huge write and one huge batch pass."""

from collections.abc import Iterator
from typing import Any

from benchmarks.contenders import Contender, checkout, line_up, rollq_client
from benchmarks.options import DATABASES, Options
from benchmarks.rollq_trials import one_read, one_write, peak_memory
from benchmarks.servers import deployment
from benchmarks.tables import Table, mb, times
from benchmarks.workload import SHAPES, WrongData

CLIENTS = {"producer": one_write, "consumer": one_read}


def run(options: Options) -> dict[str, Any]:
    count = 2 * 10**9 // options.shrink // SHAPES["long"].mean_bytes
    data: dict[str, Any] = {}
    for contender in line_up(options, options.among(*DATABASES, "sqlite-folder", "sqlite-s3")):
        found, env = data.setdefault(contender.key, {}), checkout(options, contender)
        with deployment(contender.system, env=env) as servers:
            for client, trial in CLIENTS.items():
                with rollq_client(servers.url, env) as run:
                    found[client] = run(trial, name="huge", count=count)
            found["worker_peak"] = peak_memory(servers.worker.pid)
        if found["producer"].pop("items") != found["consumer"].pop("items"):
            raise WrongData("the batch is not what was written")
    return data


def tables(data: dict[str, Any]) -> Iterator[Table]:
    rows = [
        [
            Contender.parse(key).label,
            mb(result["producer"]["bytes"]),
            mb(result["worker_peak"]),
            *(times(result[client]["growth"] / result["producer"]["bytes"]) for client in CLIENTS),
            *(f"{result[client]['seconds']:.1f} s" for client in CLIENTS),
        ]
        for key, result in data.items()
    ]
    header = ["system", "data", "worker", "producer over data", "consumer over data", "write", "read"]
    yield Table("Peak memory for one write and one batch; a client's includes the data", header, rows)
