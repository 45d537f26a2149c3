import contextlib

import pytest

from tests.gateway.engines import LlamaCpp, Sglang, Vllm
from tests.gateway.support import Run

DIALECTS = {"vllm": Vllm, "sglang": Sglang, "llamacpp": LlamaCpp}


@pytest.fixture(params=DIALECTS)
def dialect(request):
    return DIALECTS[request.param]


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def run(rq_sqlite):
    """An experiment of one episode a step, at a temperature of 0.7."""
    with Run(rq_sqlite) as run:
        yield run


@pytest.fixture
def engine():
    with Vllm() as engine:
        yield engine


@pytest.fixture
def gateway(run, engine):
    with run.gateway(engine) as gateway:
        yield gateway


@pytest.fixture
def episode(run):
    return run.episode()
