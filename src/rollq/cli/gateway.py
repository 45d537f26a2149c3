"""`rollq gateway`."""

import logging
import signal
import sys
from concurrent.futures import Future
from typing import Annotated

from typer import Argument, Option

from rollq.cli.options import client_command_with_own_token
from rollq.core.errors import InvalidInput
from rollq.gateway.settings import Settings
from rollq.transport.settings import ConnectionOptions


@client_command_with_own_token
def gateway(
    experiment: Annotated[str, Argument(help="The experiment whose episodes it serves.")],
    engine: Annotated[
        list[str],
        Option(envvar="ROLLQ_ENGINES", help="URL of a vLLM, SGLang or llama.cpp server. Repeat it for more."),
    ],
    host: Annotated[str, Option(help="Address to listen on.")] = Settings.host,
    port: Annotated[
        int, Option(min=0, max=65_535, help="Port for agents; 0 picks a free one.")
    ] = Settings.port,
    token: Annotated[
        str | None,
        Option(envvar="ROLLQ_GATEWAY_TOKEN", help="Turns on the routes for harnesses, and guards them."),
    ] = None,
    model: Annotated[
        str | None, Option(help="The engines' model or adapter. Default: the first they list")
    ] = None,
    engine_key: Annotated[str | None, Option(envvar="ROLLQ_ENGINE_KEY", help="The engines' API key.")] = None,
    engine_timeout: Annotated[
        float, Option(min=0.1, help="Seconds for an engine to answer.")
    ] = Settings.engine_timeout,
    experts_per_token: Annotated[
        int | None, Option(min=1, help="Store SGLang's routed experts, of which a layer picks this many.")
    ] = None,
    keep_alive: Annotated[
        float, Option(min=0.01, help="Seconds between a stream's keep-alives.")
    ] = Settings.keep_alive,
    timeout: Annotated[
        float, Option(min=0.1, help="Seconds that a call waits for rollq, or for an engine to be up.")
    ] = Settings.timeout,
    http_port: Annotated[int | None, Option(min=0, max=65_535, help="Serve /metrics on this port.")] = None,
    *,
    connection: ConnectionOptions,
) -> None:
    """Serve OpenAI's and Anthropic's APIs, and store each call as a turn of an episode."""
    if sys.platform == "win32":
        raise InvalidInput("a gateway needs Linux or macOS; on Windows, run it under WSL")
    import rollq
    from rollq.client.fronts import run_blocking
    from rollq.core.memory import tune_for_serving
    from rollq.gateway.server import run

    settings = Settings(
        engines=engine,
        host=host,
        port=port,
        # A secret that was read from a file often ends in a line break.
        token=token and token.strip(),
        model=model,
        engine_key=engine_key and engine_key.strip(),
        engine_timeout=engine_timeout,
        experts_per_token=experts_per_token,
        keep_alive=keep_alive,
        timeout=timeout,
        http_port=http_port,
    )
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("rollq").setLevel(logging.INFO)
    tune_for_serving()
    stopped: Future[object] = Future()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None if stopped.done() else stopped.set_result(None))
    # On the clients' own thread, which spares each turn four crossings between threads.
    run_blocking(run(rollq.AsyncExperiment(experiment, timeout=timeout, **connection), settings, stopped))
