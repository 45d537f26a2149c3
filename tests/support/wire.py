"""Requests made by hand, for what the clients would never send."""

from rollq.client.fronts import run_blocking
from rollq.client.session import Session
from rollq.core.packing import pack
from rollq.transport.settings import ConnectionSettings


class Wire:
    def __init__(self, rq):
        self._session = Session(ConnectionSettings.load(**rq.options), "test", 30)

    def __call__(self, buffer, verb, data=None, **body):
        data = pack(body) if data is None else data
        return run_blocking(self._session.send(buffer, verb, data, self._session.deadline()))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        run_blocking(self._session.connection.close())
