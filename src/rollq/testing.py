"""The pytest plugin. Installing rollq registers it, so every run of pytest imports this: keep it light."""

import os
from collections.abc import Iterator

import pytest

import rollq


@pytest.fixture
def rollq_service(monkeypatch: pytest.MonkeyPatch) -> Iterator["rollq.LocalService"]:
    """An empty rollq for one test. Clients and child processes find it through `ROLLQ_URL`."""
    # The developer's own variables may lead to a real deployment.
    for name in list(os.environ):
        if name.startswith("ROLLQ_") and name != "ROLLQ_NATS_SERVER":
            monkeypatch.delenv(name)
    with rollq.local() as service:
        monkeypatch.setenv("ROLLQ_URL", service.url)
        yield service
