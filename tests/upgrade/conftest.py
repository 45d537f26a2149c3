import os

import pytest

import rollq
from tests.upgrade import snapshot, upgrade_steps


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """A folder with the docs and examples of 0.2.0, as a user has them who has followed the changelog."""
    folder = snapshot.unpack("0.2.0-programs.tar.xz", tmp_path_factory.mktemp("programs"))
    upgrade_steps.apply(folder)
    return folder


@pytest.fixture(scope="module")
def _service():
    with pytest.MonkeyPatch.context() as patch:
        for name in [
            name for name in os.environ if name.startswith("ROLLQ_") and name != "ROLLQ_NATS_SERVER"
        ]:
            patch.delenv(name)
        with rollq.local() as service:
            patch.setenv("ROLLQ_URL", service.url)
            yield


@pytest.fixture
def admin(_service, tmp_path, monkeypatch):
    """An empty service, which programs find through the environment, and an empty working directory."""
    monkeypatch.chdir(tmp_path)
    # Hugging Face's libraries would report their use.
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "1")
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", True)
    with rollq.Admin(timeout=60) as admin:
        yield admin
        for config in admin.list_buffers():
            admin.delete_buffer(config.name)
