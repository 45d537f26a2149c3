"""The shipped files, and what it takes to run them."""

import functools
import json
import os
import re
import shutil
import subprocess
import urllib.error
import urllib.request
from unittest import mock

import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import ROOT, Nats, Worker

DEPLOY = ROOT / "deploy"
ROLES = (DEPLOY / "config/roles.conf").read_text()
OVERLAYS = sorted(f"overlays/{one.name}" for one in (DEPLOY / "kubernetes/overlays").iterdir())

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def make_passwords():
    lines = subprocess.check_output([DEPLOY / "make-passwords"], text=True).split()
    return dict(line.split("=") for line in lines)


def nats_with_roles(folder, passwords, roles=ROLES):
    with mock.patch.dict(os.environ, passwords):
        return Nats(folder, roles)


def login(passwords, user):
    return {"user": user, "password": passwords[f"NATS_{user.upper().replace('-', '_')}_PASSWORD"]}


def get(port, path):
    """The status and the body. A port that nobody listens on has the status 0."""
    try:
        with _DIRECT.open(f"http://127.0.0.1:{port}{path}", timeout=30) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()
    except OSError as error:
        return 0, str(error)


class WatchedWorker(Worker):
    """A worker with health, metrics and JSON logs."""

    def __init__(self, url, db, **settings):
        super().__init__(url, db, http_port=0, log_format="json", **settings)

    def get(self, path):
        return get(self.wait_for(r"metrics on http://[\d.]+:(\d+)")[1], path)

    def scrape(self):
        status, text = self.get("/metrics")
        assert status == 200, text
        return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def start_all(stack, processes):
    """Start them side by side, and stop them with the stack."""
    for process in processes:
        stack.callback(process.start(wait=False).stop)
    for process in processes:
        process.wait_for(process.ready)
    return processes


def values(samples, name, **labels):
    return [one.value for one in samples if one.name == name and labels.items() <= one.labels.items()]


def code_block(page, language, holding=""):
    """The first block of a language on a page of the docs, among those that hold some text."""
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    return next(block for block in blocks if holding in block)


def tool(name):
    """Where a program is, or None. scripts/get-deploy-tools gets them."""
    return shutil.which(name, path=f"{ROOT / '.tools/deploy/bin'}{os.pathsep}{os.environ['PATH']}")


@functools.cache
def render(folder):
    """The manifests of a folder under deploy/kubernetes."""
    command = [tool("kustomize"), "build"] if tool("kustomize") else [tool("kubectl"), "kustomize"]
    assert command[0], "neither kustomize nor kubectl is installed; `make test` says how to get one"
    return list(yaml.safe_load_all(subprocess.check_output([*command, DEPLOY / "kubernetes" / folder])))


def dashboard_queries():
    panels = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel.get("targets", ())]
