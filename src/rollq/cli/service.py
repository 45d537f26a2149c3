"""`rollq serve` and `rollq worker`."""

import sys
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Option

from rollq.cli.options import service_command
from rollq.core.errors import Unavailable
from rollq.worker.settings import ServeSettings, WorkerSettings

S = TypeVar("S", bound=WorkerSettings)

_Database = Annotated[str | None, Option(help="sqlite:///path or postgresql://user:password@host/name.")]
_Payloads = Annotated[str | None, Option(help="Keep large writes in this folder, or s3://bucket/prefix.")]
_HttpPort = Annotated[int | None, Option(help="Serve /healthz, /readyz and /metrics on this port.")]
_HttpHost = Annotated[str | None, Option(help="Address for --http-port. Default: 127.0.0.1")]
_StreamBytes = Annotated[int | None, Option(help="Size of each buffer's publish stream. Default: no limit")]
_LogFormat = Annotated[str | None, Option(help="text or json. Default: text")]
_LogLevel = Annotated[str | None, Option(help="debug, info, warning or error. Default: info")]


def _settings(kind: type[S], shared: dict[str, Any], **flags: Any) -> S:
    if sys.platform == "win32":
        raise Unavailable("a worker needs Linux or macOS; on Windows, run it under WSL")
    known = {key: value for key, value in shared.items() if key in kind.model_fields}
    return kind.load(**known | {key: value for key, value in flags.items() if value is not None})


@service_command
def serve(
    port: Annotated[int | None, Option(help="Port for NATS; 0 picks a free one. Default: 4222")] = None,
    host: Annotated[str | None, Option(help="Address for NATS. Any but loopback needs a token.")] = None,
    data_dir: Annotated[Path | None, Option(help="Where the data goes. Default: ./rollq-data")] = None,
    db: _Database = None,
    payloads: _Payloads = None,
    nats_server: Annotated[Path | None, Option(help="The nats-server program to start.")] = None,
    url_file: Annotated[Path | None, Option(help="Write the URL here once ready; removed at exit.")] = None,
    http_port: _HttpPort = None,
    http_host: _HttpHost = None,
    stream_bytes: _StreamBytes = None,
    log_format: _LogFormat = None,
    log_level: _LogLevel = None,
    *,
    shared: dict[str, Any],
) -> None:
    """Run NATS and a worker on this machine. Both stop together."""
    settings = _settings(ServeSettings, **locals())
    from rollq.worker.process import run_serve

    run_serve(settings)


@service_command
def worker(
    db: _Database = None,
    payloads: _Payloads = None,
    http_port: _HttpPort = None,
    http_host: _HttpHost = None,
    stream_bytes: _StreamBytes = None,
    stream_replicas: Annotated[int | None, Option(help="Copies of each publish stream. Default: 1")] = None,
    log_format: _LogFormat = None,
    log_level: _LogLevel = None,
    *,
    shared: dict[str, Any],
) -> None:
    """Run one worker on an existing NATS. On PostgreSQL, run as many as you like."""
    settings = _settings(WorkerSettings, **locals())
    from rollq.worker.process import run_worker

    run_worker(settings)
