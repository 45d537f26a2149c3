import pytest

from tests.support.wire import Wire


@pytest.fixture
def wire(rq):
    with Wire(rq) as send:
        yield send
