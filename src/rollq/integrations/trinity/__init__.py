"""`storage_type: rollq` for Trinity-RFT 0.6. docs/trinity.md has the lines to add."""

from pathlib import Path

PLUGIN_DIR = Path(__file__).with_name("plugins")
"""The folder for Trinity-RFT's `--plugin-dir`."""
