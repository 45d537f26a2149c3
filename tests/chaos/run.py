"""One run: start everything, strike on schedule, drain the buffers, and gather the evidence."""

import contextlib
import dataclasses
import math
import re
import time

import rollq
from tests.chaos import checker, clients, paced, payloads, schedule
from tests.chaos.deployment import deploy
from tests.chaos.journal import Journals
from tests.support.processes import Worker

# How long the run waits for a step before it calls the service stuck.
_PATIENCE = 90.0
_PAGE = 500
BUFFERS = {config.name: config for config in (*clients.BUFFERS, paced.BUFFER)}


def run(layout, outages, folder, *, seed=0, buffers=tuple(BUFFERS), worker=Worker, report=lambda line: None):
    folder.mkdir(parents=True, exist_ok=True)
    journals, survived = Journals(folder), []
    with (
        deploy(layout, folder, seed, worker) as site,
        rollq.Admin(url=site.direct_url, timeout=_PATIENCE) as admin,
        contextlib.ExitStack() as stack,
    ):
        if site.store:
            (folder / "has-store").touch()
        for name in buffers:
            admin.create_buffer(BUFFERS[name])
        for client in clients.CLIENTS + paced.CLIENTS:
            if client.buffer in buffers:
                site.clients.append(clients.ClientProcess(client, site.url("clients"), folder).start())
                stack.callback(site.clients[-1].close)

        # No outage starts until all are at work again, so that each delay has one cause.
        slowest, delay = _await_work(site, journals, 0)
        for faults in outages:
            if delay == math.inf:
                break
            schedule.strike(site, faults)
            survived.append(checker.Outage([fault.kind for fault in faults], time.time()))
            slowest, delay = _await_work(site, journals, survived[-1].ended)
            what = " + ".join(f"{fault.kind} ({fault.seconds:.1f} s)" for fault in faults)
            report(f"{layout}: {what}: all at work after {delay:.1f} s, {slowest} last")

        mishaps = [f"{slowest} is stuck"] if delay == math.inf else []
        (folder / "stop").touch()
        mishaps += _await_exit(site, clients.Producer)
        ended = time.time()
        for name in buffers:
            admin.end(name)
        mishaps += _await_exit(site, clients.Client)
        for process in site.workers:
            if not process.running or "Traceback" in process.output:
                mishaps.append(f"a worker failed: {process.output.partition('Traceback')[2][:1500]}")
        stats = {name: dataclasses.asdict(admin.stats(name)) for name in buffers}
        # Before the download, which so shows that collection has taken nothing that is needed.
        surplus = payloads.surplus(site.store, stats) if site.store else {}
        store = {name: list(_download(admin, name)) for name in buffers}
        expired = re.findall(r"the slot (\w+) of", "".join(process.output for process in site.workers))
        return checker.Evidence(
            journals.read(), store, stats, survived, mishaps, site.elections, ended, surplus, expired
        )


def _await_work(site, journals, since):
    """The last client to be back at work, and how long it took."""
    names = [process.client.name for process in site.clients]
    deadline = time.monotonic() + _PATIENCE
    while True:
        delays = checker.delays(journals.read(), since, names)
        slowest = max(delays, key=delays.get)
        if delays[slowest] < math.inf or time.monotonic() > deadline:
            return slowest, delays[slowest]
        time.sleep(0.2)


def _await_exit(site, role):
    deadline = time.monotonic() + _PATIENCE
    return [
        f"{process.client.name} did not finish"
        for process in site.clients
        if isinstance(process.client, role) and not process.finishes_by(deadline)
    ]


def _download(admin, buffer):
    start = 1
    while page := admin.list_items(buffer, position_min=start, limit=_PAGE):
        for info, item in zip(page, admin.query(buffer, position_min=start, limit=len(page)), strict=True):
            late = tuple(paced.late_values(item).items()) if buffer == "paced" else ()
            yield checker.Stored(info.position, item.eid.uid, clients.digest(item, buffer), info.state, late)
        start = page[-1].position + 1
