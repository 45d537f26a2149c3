import pytest

from tests.experiments.support import Lab


@pytest.fixture
def lab(rq):
    return Lab(rq)


@pytest.fixture
def lab_sqlite(rq_sqlite):
    return Lab(rq_sqlite)


@pytest.fixture
def lab_clocked(clocked):
    return Lab(clocked)
