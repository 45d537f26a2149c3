import pytest
from playwright.sync_api import expect, sync_playwright
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rollq import EID, Experience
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


@pytest.fixture(scope="session")
def _viewers():
    started = []
    yield started
    for viewer in started:
        assert viewer.stop() == 0


@pytest.fixture
def rq(rq_sqlite):
    return rq_sqlite


@pytest.fixture
def viewer(rq, _viewers, tokenizer, tmp_path):
    """One viewer, with a tokenizer, for all tests."""
    if not _viewers:
        tokenizer.save(str(tmp_path / "tokenizer.json"))
        _viewers.append(Viewer(rq, tmp_path, "--tokenizer", tmp_path).start())
    yield _viewers[0]
    assert "Traceback" not in _viewers[0].output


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
