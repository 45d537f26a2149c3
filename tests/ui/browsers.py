"""Starting a browser, which is Chromium or the Firefox that FIREFOX names, and reading its pages."""

import os
import shutil

from tests.ui.chromium import find_chromium

# It can look up no name, so none of its own services reaches out.
_OFFLINE = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.healthreport.uploadEnabled": False,
}


def launch(playwright):
    if firefox := os.environ.get("FIREFOX"):
        program = shutil.which(firefox)
        assert program, f"FIREFOX names {firefox}, which is not installed"
        # This channel drives an ordinary Firefox over WebDriver BiDi, rather than Playwright's own build.
        return playwright.firefox.launch(
            channel="moz-firefox", executable_path=program, firefox_user_prefs=_OFFLINE
        )
    program = find_chromium(playwright)
    assert program, "Chromium is not installed; `make test` gets it, or set CHROMIUM to its path"
    return playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


def positions(page):
    return page.locator(".items td:first-child")


def numbers(first, last, step=-1):
    return [str(number) for number in range(first, last + step, step)]
