import multiprocessing

import pytest

from tests.consumers.children import Child

# Importing these takes seconds, so one server does it once and forks every child.
PRELOAD = ["pytest", "torch._dynamo", "tests.consumers.programs"]


@pytest.fixture
def start():
    """Runs a function in a child process, which is killed at the end of the test."""
    multiprocessing.set_forkserver_preload(PRELOAD)
    children = []

    def start(function, *arguments, method="forkserver", **options):
        children.append(Child(multiprocessing.get_context(method), function, arguments, options))
        return children[-1]

    yield start
    for child in children:
        child.kill()
