"""Finding a browser. As a program, it succeeds if there is one."""

import os
import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

_NAMES = ("chromium", "google-chrome", "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome")


def find_chromium(playwright):
    """The program that CHROMIUM names, else one on PATH or in the virtual environment, else Playwright's."""
    places = os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.prefix, "bin"))])
    chosen = os.environ.get("CHROMIUM")
    names = [chosen] if chosen else [*_NAMES, playwright.chromium.executable_path]
    return next(filter(None, (shutil.which(name, path=places) for name in names)), None)


if __name__ == "__main__":
    with sync_playwright() as playwright:
        sys.exit(find_chromium(playwright) is None)
