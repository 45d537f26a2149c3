"""Builds the peers' environment, and keeps their Ray on this machine."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
DEFAULT_ENVIRONMENT = ROOT / ".venv-peers"
REQUIREMENTS = Path(__file__).with_name("requirements.txt")
# Installed without its dependencies: they include GPU training stacks that its buffers never import.
TRINITY = "trinity-rft==0.6.0"

SETTINGS = {
    # Despite its name this holds on Linux too: Ray then takes 127.0.0.1 as the node's address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_OFFLINE": "1",
    # Both default to 8, which only contend on a small machine.
    "TQ_NUM_THREADS": "1",
    "TQ_CLIENT_ZMQ_IO_THREADS": "1",
    "TRINITY_LOG_LEVEL": "ERROR",
}


def build_environment() -> Path:
    """Install the peers, unless these very versions are installed already."""
    wanted = f"{REQUIREMENTS.read_text()}{TRINITY}\n"
    stamp = DEFAULT_ENVIRONMENT / "installed.txt"
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing the peers in {DEFAULT_ENVIRONMENT}", file=sys.stderr)
        install = [DEFAULT_ENVIRONMENT / "bin/python", "-m", "pip", "install", "--quiet"]
        subprocess.run([sys.executable, "-m", "venv", "--clear", DEFAULT_ENVIRONMENT], check=True)
        subprocess.run([*install, "--requirement", REQUIREMENTS], check=True)
        subprocess.run([*install, "--no-deps", TRINITY], check=True)
        stamp.write_text(wanted)
    return DEFAULT_ENVIRONMENT


@contextmanager
def surroundings() -> Iterator[tuple[str, dict[str, str]]]:
    """A folder for a peer's files, and the variables that keep Ray on this machine."""
    # Ray keeps sockets in its own directory, and their paths would be too long under most TMPDIRs.
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory(dir="/tmp") as ray_directory:
        # Even with usage statistics off, Ray asks the clouds' metadata addresses where it runs,
        # unless a file in the home directory already names a provider.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
        yield folder, {**SETTINGS, "HOME": folder, "RAY_TMPDIR": ray_directory}
