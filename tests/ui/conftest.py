import pytest
from playwright.sync_api import expect, sync_playwright
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rollq import EID, Experience
from rollq.producers import writer
from tests.support.processes import Worker
from tests.support.s3 import BUCKET, S3
from tests.support.service import Service, unique
from tests.ui.browsers import launch
from tests.ui.support import Viewer

expect.set_options(timeout=30_000)


@pytest.fixture(scope="session")
def tokenizer():
    """One token for each byte, so that any character beyond ASCII takes several."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


@pytest.fixture(scope="package")
def _with_bucket(nats, postgres, tmp_path_factory):
    """The options of a service on PostgreSQL that keeps its payloads in S3."""
    prefix = unique("t")
    with S3(tmp_path_factory.mktemp("s3")) as s3:
        settings = {"env": s3.credentials(), "prefix": prefix, "payloads": f"s3://{BUCKET}/ui"}
        with Worker(nats.url, postgres.create_database(), **settings) as worker:
            yield {"url": nats.url, "prefix": prefix}
    assert "Traceback" not in worker.output


@pytest.fixture
def rq(request, monkeypatch):
    if getattr(request, "param", None) == "sqlite":
        yield request.getfixturevalue("rq_sqlite")
        return
    # Or these small writes would all stay in the database.
    monkeypatch.setattr(writer, "PLACED_WRITE_BYTES", 1)
    with Service(**request.getfixturevalue("_with_bucket")) as service:
        yield service
        service.delete_buffers()


@pytest.fixture(scope="package")
def _viewers(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("viewer")
    tokenizer.save(str(folder / "tokenizer.json"))
    started = {}

    def viewer_of(rq):
        if (prefix := rq.options["prefix"]) not in started:
            started[prefix] = Viewer(rq, folder, "--tokenizer", folder).start()
        return started[prefix]

    yield viewer_of
    assert {viewer.stop() for viewer in started.values()} <= {0}


@pytest.fixture
def viewer(rq, _viewers):
    """One viewer, with a tokenizer, for all tests of a service."""
    yield (viewer := _viewers(rq))
    assert "Traceback" not in viewer.output


# Playwright runs an event loop in this thread, which must be gone before another module's async tests.
@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield launch(playwright)


@pytest.fixture
def page(browser):
    """A page that fails the test if a script throws, breaks the policy, or asks another host."""
    problems = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda one: one.url.startswith("http://127.0.0.1:") or problems.append(one.url))
        page.on("console", lambda one: "Failed to load resource" in one.text or problems.append(one.text))
        page.problems = problems
        yield page
    assert not problems


@pytest.fixture
def rollout(tokenizer):
    def make(prompt, response, *, task="t", run=0, **fields):
        tokens, length = tokenizer.encode(prompt + response).ids, len(prompt.encode())
        return Experience(tokens=tokens, prompt_length=length, eid=EID(task=task, run=run), **fields)

    return make
