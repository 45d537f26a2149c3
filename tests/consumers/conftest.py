import multiprocessing

import pytest

from tests.consumers.children import Child


@pytest.fixture
def start():
    """Runs a function in a child process, which is killed at the end of the test."""
    children = []

    def start(function, *arguments, method="forkserver", **options):
        children.append(Child(multiprocessing.get_context(method), function, arguments, options))
        return children[-1]

    yield start
    for child in children:
        child.kill()
