"""`rollq serve`, draining, and what a user gets from installing the package."""

import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from rollq import Admin, NotAuthorized, Unavailable
from rollq.worker import local_nats
from tests.deploy.support import code_block
from tests.support.processes import ROOT, Process, Worker, clean_environment, gone, rollq_command
from tests.support.service import Service, eventually, experience, unique, versions

READY = r"worker ready on (nats://\S+)"


def serve(folder, *flags, **env):
    return Process(rollq_command("serve", "--port", 0, *flags), READY, cwd=folder, env=env)


def test_serve_leaves_no_child_and_no_loss_however_it_ends(tmp_path):
    server, url_file = serve(tmp_path, "--url-file", "job/url"), tmp_path / "job/url"
    for number, ending in enumerate((signal.SIGKILL, signal.SIGTERM, signal.SIGINT)):
        with server, Service(url=server.wait_for(READY)[1]) as rq:
            assert eventually(url_file.exists)
            assert url_file.read_text() == f"{rq.options['url']}\n"
            buffer = rq.buffer() if number == 0 else buffer  # noqa: F821 (from the round before)
            rq.producer(buffer).publish([experience(number)])
            eventually(lambda: versions(rq.admin.query(buffer)) == list(range(number + 1)))  # noqa: B023
            children = psutil.Process(server.pid).children(recursive=True)
            assert "nats-server" in [child.name() for child in children]
            server.signal(ending)
            assert server.wait() == (-ending if ending == signal.SIGKILL else 0)
            eventually(lambda: gone(children))  # noqa: B023
            assert url_file.exists() == (ending == signal.SIGKILL)
    assert "Traceback" not in server.output


def test_serve_takes_a_token_and_stops_when_nats_does(tmp_path):
    with serve(tmp_path, "--data-dir", 'odd $name "x"', ROLLQ_TOKEN='se"cr$et') as server:
        url = server.wait_for(READY)[1]
        with Admin(url=url) as stranger, pytest.raises(NotAuthorized):
            stranger.list_buffers()
        with Admin(url=url, token='se"cr$et') as admin:
            assert admin.list_buffers() == []
        [nats] = [c for c in psutil.Process(server.pid).children(recursive=True) if c.name() == "nats-server"]
        assert "cr$et" not in " ".join(nats.cmdline())
        nats.kill()
        assert server.wait() == 1
    assert "nats-server stopped" in server.output
    assert "cr$et" not in server.output


def test_serve_stops_even_if_nats_does_not(tmp_path):
    with serve(tmp_path) as server, Service(url=server.wait_for(READY)[1]) as rq:
        rq.filled(1)
        children = psutil.Process(server.pid).children(recursive=True)
        [nats] = [child for child in children if child.name() == "nats-server"]
        if "v2.9." not in run(nats.exe(), "--version"):
            assert '"sync_interval": "always"' in nats.environ()["ROLLQ_NATS_JETSTREAM"]
        nats.suspend()
        assert server.stop() == 0
        eventually(lambda: gone(children))


_HANGS_WHILE_CLOSING = """
import threading
from rollq.cli.main import main
from rollq.worker import process
from rollq.worker.store.facade import Store

process._TIME_TO_CLOSE = 1
Store.close = lambda _: threading.Event().wait()
main()
"""


def test_serve_stops_even_if_the_worker_does_not(tmp_path):
    server = serve(tmp_path, ROLLQ_DRAIN_TIMEOUT="0")
    server.command[1:3] = ["-c", _HANGS_WHILE_CLOSING]
    with server:
        children = psutil.Process(server.pid).children(recursive=True)
        assert server.stop() == 1
        eventually(lambda: gone(children))
    assert "exiting now" in server.output


def test_serve_says_what_to_do_when_it_cannot_start(tmp_path):
    def refusal(*flags):
        server = serve(tmp_path, *flags).start(wait=False)
        assert server.wait() == 1
        return server.output

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another --port" in refusal("--port", taken.getsockname()[1])
    assert "needs a token" in refusal("--host", "0.0.0.0")
    assert list(tmp_path.iterdir()) == []


def test_a_missing_nats_server_says_how_to_get_one(monkeypatch):
    monkeypatch.setattr(local_nats.shutil, "which", lambda *_, **__: None)
    with pytest.raises(Unavailable, match="apt-get install nats-server"):
        local_nats.find_nats_server()


def test_workers_migrate_together_and_a_drain_fails_no_call(nats, postgres):
    prefix, url = unique(), postgres.create_database()
    workers = [Worker(nats.url, url, prefix=prefix).start(wait=False) for _ in range(3)]
    try:
        for worker in workers:
            worker.wait_for(worker.ready)
        with Service(url=nats.url, prefix=prefix) as rq, ThreadPoolExecutor(6) as trainers:
            buffer = rq.buffer()
            reads = [trainers.submit(rq.consumer(buffer).read, 1) for _ in range(6)]
            eventually(lambda: rq.admin.stats(buffer).waiting_reads == 6)
            assert [worker.stop() for worker in workers[:2]] == [0, 0]
            rq.producer(buffer).write([experience(n) for n in range(6)])
            assert sorted(versions(read.result())[0] for read in reads) == list(range(6))
    finally:
        for worker in workers:
            worker.stop()
    assert not any("WARNING" in worker.output or "ERROR" in worker.output for worker in workers)


def readme_example():
    return re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_rollq_serves_the_readme_example_and_the_plain_client(tmp_path, source):
    """The package is installed alone, over this environment's dependencies; its worker gets no torch."""
    site, elsewhere, no_torch = tmp_path / "site", tmp_path / "elsewhere", tmp_path / "no_torch"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(
        sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, package
    )
    assert (site / "rollq" / "__init__.pyi").exists(), "lazy_loader reads the public names from it"
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"bin", "rollq"}
    for folder in (elsewhere, no_torch):
        folder.mkdir()
    (no_torch / "torch.py").write_text("raise ModuleNotFoundError('torch', name='torch')")

    # Without site processing, the checkout's editable install cannot stand in for a missing file.
    python, path = (sys.executable, "-S"), f"{site}{os.pathsep}{Path(pytest.__file__).parents[1]}"
    command = [
        *python,
        site / "bin" / "rollq",
        "serve",
        "--port",
        0,
        "--nats-server",
        local_nats.find_nats_server(),
    ]
    with Process(
        command, READY, cwd=elsewhere, env={"PYTHONPATH": f"{no_torch}{os.pathsep}{path}"}
    ) as server:
        env = clean_environment(PYTHONPATH=path, ROLLQ_URL=server.wait_for(READY)[1])
        printed = run(*python, "-c", readme_example(), cwd=elsewhere, env=env)
        assert printed.splitlines() == [f"{step} {{'sums': [1.0, 0.0, 1.0, 0.0]}}" for step in (1, 2, 3)]
        plain = run(*python, ROOT / "examples" / "plain_client.py", cwd=elsewhere, env=env)
    if source == "wheel":
        (elsewhere / "test_mine.py").write_text(code_block("systems.md", "python", "rollq_service"))
        env |= {"ROLLQ_NATS_SERVER": local_nats.find_nats_server(), "ROLLQ_PREFIX": "production"}
        assert "1 passed" in run(*python, "-m", "pytest", cwd=elsewhere, env=env)
    assert plain.splitlines() == [
        f"position {n + 1}: tokens [101, 102, {n}], reward {n / 4}" for n in range(4)
    ]
    assert "rollq" not in re.findall(
        r"^(?:import|from) (\w+)", (ROOT / "examples" / "plain_client.py").read_text(), re.M
    )
