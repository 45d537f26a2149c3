"""The servers of a run, with a proxy on every connection to NATS and to PostgreSQL."""

import asyncio
import contextlib
import json
import time
from dataclasses import dataclass, field

from rollq.transport.connection import Connection
from rollq.transport.protocol import Transient
from rollq.transport.settings import ConnectionSettings
from tests.chaos import payloads, standby
from tests.support.processes import Nats, Postgres, Worker, free_port
from tests.support.proxy import Proxy

LAYOUTS = {
    "sqlite": "SQLite, 1 worker, 1 NATS server",
    "postgres": "PostgreSQL, 3 workers, 3 NATS nodes",
    "s3": "SQLite and S3",
    "folder": "PostgreSQL, 2 workers and a folder",
    "standby": "PostgreSQL with a standby, 2 workers",
}
WITH_STORE = ("s3", "folder")


@dataclass
class Deployment:
    nodes: list[Nats]
    workers: list[Worker] = field(default_factory=list)
    postgres: Postgres | None = None
    pair: standby.Pair | None = None
    store: payloads.Folder | payloads.Bucket | None = None
    proxies: dict[str, list[Proxy]] = field(default_factory=dict)
    """By whose connections they carry."""
    clients: list = field(default_factory=list)
    elections: list[float] = field(default_factory=list)
    """For each fault of a cluster, the seconds from its nodes being up to its streams having leaders."""

    def url(self, side):
        return ",".join(f"nats://127.0.0.1:{proxy.port}" for proxy in self.proxies[side])

    def client(self, name):
        return next(process for process in self.clients if process.client.name == name)

    @property
    def direct_url(self):
        return ",".join(node.url for node in self.nodes)

    def await_leaders(self):
        """Wait until the cluster says that each buffer's stream, and its consumer, have a leader."""
        if len(self.nodes) > 1:
            start, buffers = time.monotonic(), {process.client.buffer for process in self.clients}
            questions = {f"$JS.API.STREAM.INFO.rollq~{buffer}" for buffer in buffers}
            questions |= {f"$JS.API.CONSUMER.INFO.rollq~{buffer}.workers" for buffer in buffers}
            asyncio.run(asyncio.wait_for(_ask_until_led(self.direct_url, questions), 90))
            self.elections.append(time.monotonic() - start)


async def _ask_until_led(url, questions):
    connection = Connection(ConnectionSettings.load(url=url), "fault suite")
    inbox = connection.new_inbox()

    def note(answer):
        if json.loads(answer.data or "{}").get("cluster", {}).get("leader"):
            questions.discard(answer.subject.removeprefix(f"{inbox}."))

    connection.subscribe(f"{inbox}.>", note)
    try:
        while questions:
            with contextlib.suppress(Transient):
                for question in list(questions):
                    await connection.publish(question, reply=f"{inbox}.{question}")
            await asyncio.sleep(0.1)
    finally:
        await connection.close()


def _cluster(folder):
    ports = [free_port() for _ in range(3)]
    routes = ", ".join(f'"nats://127.0.0.1:{port}"' for port in ports)
    # A client that was told of the other nodes would go round the proxies.
    cluster = f"name: faults, no_advertise: true, routes: [{routes}]"
    return [
        Nats(folder / f"nats-{n}", f'server_name: n{n}\ncluster {{ listen: "127.0.0.1:{port}", {cluster} }}')
        for n, port in enumerate(ports)
    ]


@contextlib.contextmanager
def deploy(layout, folder, seed, worker=Worker):
    """Start the servers. On the way out, kill them and leave their logs in `folder`."""
    with contextlib.ExitStack() as stack:

        def launch(name, server):
            stack.callback(lambda: (folder / f"{name}.log").write_text(server.output))
            stack.callback(server.start(wait=False).kill)
            return server

        def proxy(server):
            return stack.enter_context(Proxy(server.port, seed))

        nodes = _cluster(folder) if layout == "postgres" else [Nats(folder / "nats-0")]
        site = Deployment([launch(f"nats-{n}", node) for n, node in enumerate(nodes)])
        site.proxies = {side: [proxy(node) for node in nodes] for side in ("clients", "workers")}
        database = f"sqlite:///{folder / 'rollq.db'}"
        if layout in ("postgres", "folder"):
            site.postgres = stack.enter_context(Postgres())
            site.proxies["database"] = [proxy(site.postgres)]
            database = f"postgresql://rollq@127.0.0.1:{site.proxies['database'][0].port}/postgres"
        elif layout == "standby":
            site.pair = stack.enter_context(standby.Pair())
            site.proxies["database"] = [proxy(server) for server in site.pair.servers]
            database = standby.url_of(one.port for one in site.proxies["database"])
        if layout == "s3":
            site.store = launch("s3", payloads.Bucket(folder))
        elif layout == "folder":
            site.store = payloads.Folder(folder)
        settings = {"stream_replicas": len(nodes), **(site.store.settings if site.store else {})}
        site.workers = [
            launch(f"worker-{n}", worker(site.url("workers"), database, **settings))
            for n in range(2 if layout in ("folder", "standby") else len(nodes))
        ]
        for server in site.nodes + site.workers:
            server.wait_for(server.ready)
        yield site
