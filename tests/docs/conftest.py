import contextlib

import pytest

from rollq import UnknownBuffer
from tests.docs.pages import Page


@pytest.fixture
def open_page(rq_sqlite, monkeypatch):
    """Opens a page, whose clients then find the shared service through the environment."""
    for variable, value in rq_sqlite.env.items():
        monkeypatch.setenv(variable, value)
    pages = []

    def open_one(name, *buffers):
        pages.append(Page(name, buffers))
        return pages[-1]

    yield open_one
    for buffer in (buffer for page in pages for buffer in page.buffers.values()):
        with contextlib.suppress(UnknownBuffer):
            rq_sqlite.admin.delete_buffer(buffer)
