import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.ui.support import Viewer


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
