"""`Admin` and `AsyncAdmin`."""

from typing import Unpack

from rollq.admin.operations import Operations
from rollq.client.fronts import AsyncClient, BlockingClient, Client, awaitable, blocking
from rollq.client.session import Session
from rollq.transport.flow_control import DEFAULT_TIMEOUT
from rollq.transport.settings import ConnectionOptions, ConnectionSettings


class _Admin(Client[Operations]):
    def __init__(
        self, *, timeout: float | None = DEFAULT_TIMEOUT, **connection: Unpack[ConnectionOptions]
    ) -> None:
        settings = ConnectionSettings.load(**connection)
        super().__init__(lambda: Operations(Session(settings, "admin", timeout)))


class Admin(_Admin, BlockingClient[Operations]):
    """Looks at buffers and administers them."""

    create_buffer = blocking(Operations.create_buffer)
    update_buffer = blocking(Operations.update_buffer)
    list_buffers = blocking(Operations.list_buffers)
    delete_buffer = blocking(Operations.delete_buffer)
    end = blocking(Operations.end)
    reset = blocking(Operations.reset)
    discard = blocking(Operations.discard)
    drop_consumer = blocking(Operations.drop_consumer)
    drop_reader = blocking(Operations.drop_reader)
    stats = blocking(Operations.stats)
    count = blocking(Operations.count)
    query = blocking(Operations.query)
    list_items = blocking(Operations.list_items)
    documents = blocking(Operations.documents)
    list_set_aside = blocking(Operations.list_set_aside)


class AsyncAdmin(_Admin, AsyncClient[Operations]):
    """`Admin` for asyncio."""

    create_buffer = awaitable(Operations.create_buffer)
    update_buffer = awaitable(Operations.update_buffer)
    list_buffers = awaitable(Operations.list_buffers)
    delete_buffer = awaitable(Operations.delete_buffer)
    end = awaitable(Operations.end)
    reset = awaitable(Operations.reset)
    discard = awaitable(Operations.discard)
    drop_consumer = awaitable(Operations.drop_consumer)
    drop_reader = awaitable(Operations.drop_reader)
    stats = awaitable(Operations.stats)
    count = awaitable(Operations.count)
    query = awaitable(Operations.query)
    list_items = awaitable(Operations.list_items)
    documents = awaitable(Operations.documents)
    list_set_aside = awaitable(Operations.list_set_aside)
