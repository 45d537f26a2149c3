"""The pages for look-up leave nothing out, and every link leads somewhere."""

import dataclasses
import inspect
import re
from collections.abc import Sequence

import pytest

import rollq
from rollq.core.filters import ClientFilters
from rollq.items.records import Row
from rollq.transport import protocol
from rollq.worker import experiment_messages, messages
from rollq.worker.api.dispatch import VERBS
from rollq.worker.settings import ServeSettings
from tests.support.processes import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*/README.md")]


def prose(path):
    return re.sub(r"(?s)```.*?```", "", path.read_text())


def anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)", prose(path))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(path):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(path)):
        yield (path.parent / target).resolve() if target else path, anchor


def test_every_link_leads_somewhere():
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken, "\n".join(broken)


def test_every_page_that_the_code_names_exists():
    patterns = ("Makefile", "scripts/*", "deploy/**/*.yaml", "deploy/**/*.conf", "examples/**/*.py")
    patterns += tuple(f"{top}/**/*.py" for top in ("src", "worker", "producers", "consumers", "benchmarks"))
    files = {path for pattern in patterns for path in ROOT.glob(pattern) if path.is_file()}
    named = {name for path in files for name in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text())}
    assert "docs/protocol.md" in named
    assert {name for name in named if not (ROOT / name).exists()} == set()


def test_the_readme_links_to_every_page():
    assert set(ROOT.glob("docs/**/*.md")) - {target for target, _ in links(ROOT / "README.md")} == set()


def _api():
    yield from rollq.__all__
    for kind in (rollq.Producer, rollq.Consumer, rollq.Admin, rollq.Slot, rollq.Experiment, rollq.Trainer):
        for name, member in inspect.getmembers(kind, inspect.isfunction):
            if name == "__init__" or not name.startswith("_"):
                parameters = inspect.signature(member).parameters.values()
                yield from (name, *(one.name for one in parameters if one.kind == one.KEYWORD_ONLY))
    # `delivered` is how a consumer builds one.
    yield from set(dir(rollq.Batch)) - {"delivered", *dir(Sequence)}
    reports = [getattr(rollq, name) for name in rollq.__all__ if name.endswith("Stats")]
    for kind in (*reports, rollq.ItemInfo, rollq.Receipt, rollq.Experience, rollq.Task):
        yield from (field.name for field in dataclasses.fields(kind))
    for model in (ClientFilters, ServeSettings, rollq.Pace, rollq.BufferConfig, rollq.ReaderConfig):
        yield from model.model_fields


def _wire():
    yield from (*VERBS, *protocol.Entry.__struct_fields__, *Row.__struct_fields__)
    for model in (*vars(messages).values(), *vars(experiment_messages).values()):
        if inspect.isclass(model) and issubclass(model, messages.Request):
            yield from model.model_fields


@pytest.mark.parametrize(("page", "names"), [("reference.md", _api), ("protocol.md", _wire)])
def test_the_page_names_all_there_is(page, names):
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", prose(ROOT / "docs" / page)))))
    assert {name for name in names() if not name.startswith("_")} - named == set()
