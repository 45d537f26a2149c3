"""Settings of `rollq worker` and `rollq serve`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from rollq.core.checks import Count, Seconds
from rollq.core.config import BufferConfig
from rollq.core.limits import DAY, HOUR, MIB
from rollq.transport.settings import ConnectionSettings

_Port = Annotated[int, Field(ge=0, le=65535)]


class WorkerSettings(ConnectionSettings):
    db: Annotated[str | None, Field(repr=False)] = None
    db_connections: Annotated[int, Field(ge=2, le=256)] = 8
    max_retry_times: Count = 3
    max_retry_interval: Seconds = 1.0
    buffers: list[BufferConfig] = Field(default_factory=list)
    """Declared at start."""

    payloads: str | None = None
    """A folder, or s3://bucket/prefix, for the records of large writes."""
    payload_grace: Annotated[float, Field(ge=4, le=7 * DAY)] = HOUR
    """How long an object may go without a commit before it is deleted. Signed URLs last a quarter of it."""
    payload_keep: Seconds = 0.0
    """How long an object outlasts its last item. A backup must be done within this time."""

    stream_bytes: Annotated[int, Field(ge=2 * MIB)] | None = None
    stream_replicas: Annotated[int, Field(ge=1, le=5)] = 1
    request_bytes: Annotated[int, Field(ge=4 * MIB)] = 64 * MIB
    """How much of clients' data the worker holds at once. Beyond it, it asks them to slow down."""
    drain_timeout: Seconds = 20.0

    http_host: str = "127.0.0.1"
    http_port: _Port | None = None
    log_format: Literal["text", "json"] = "text"
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], BeforeValidator(lambda level: str(level).lower())
    ] = "info"


class ServeSettings(WorkerSettings):
    host: str = "127.0.0.1"
    port: _Port = 4222
    data_dir: Path = Path("rollq-data")
    nats_server: Path | None = None
    url_file: Path | None = None
