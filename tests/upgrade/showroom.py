"""A worker and a viewer, for the listing of what they offer."""

import contextlib

from tests.deploy.support import start_all
from tests.support.processes import Nats, Process, rollq_command


@contextlib.contextmanager
def showroom(folder, env=None):
    """Yields the arguments of `surface.listing`. With the release's `env`, it shows the release."""
    with Nats(folder / "nats") as nats, contextlib.ExitStack() as stack:
        commands = [
            ("worker", "--url", nats.url, "--db", f"sqlite:///{folder}/rollq.db", "--http-port", 0),
            ("ui", "--url", nats.url, "--port", 0),
        ]
        address = r"(?:metrics on|viewer at) (http://[\d.]+:\d+)"
        processes = start_all(stack, [Process(rollq_command(*one), address, env=env) for one in commands])
        worker, viewer = (process.wait_for(address)[1] for process in processes)
        yield {"url": nats.url, "worker": worker, "viewer": viewer}
