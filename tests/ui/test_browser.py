import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import Error, expect, sync_playwright

from rollq import EID, Experience
from tests.support.processes import Worker
from tests.support.service import Service, experience, unique
from tests.ui.chromium import find_chromium
from tests.ui.support import Viewer, write_undecodable

MARKUP = '</td><img src=x onerror="window.ran=1"><script>window.ran=1</script><a href="//x.test">'

expect.set_options(timeout=30_000)


# Playwright runs an event loop in this thread, which must be gone before another module's async tests.
@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        program = find_chromium(playwright)
        assert program, "Chromium is not installed; `make test` gets it, or set CHROMIUM to its path"
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    """A page that fails the test if a script throws, breaks the policy, or asks another host."""
    problems = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", problems.append)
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


def positions(page):
    return page.locator("tbody td:first-child")


def numbers(first, last, step=-1):
    return [str(number) for number in range(first, last + step, step)]


def test_from_the_overview_through_filters_and_pages(rq, viewer, page):
    name = rq.buffer()
    rq.producer(name).write([experience(n // 10, task=f"t{n // 4}", run=n % 4, reward=n) for n in range(60)])
    rq.consumer(name, batch_size=8).read().ack()
    page.goto(viewer.url)
    page.get_by_role("link", name=name).click()
    expect(page.locator(".tile strong")).to_have_text(["52", "0", "0", "0", "8", "0"])
    expect(page.locator(".chart .plot")).to_have_count(3)

    for button, shown in [
        ("Older ›", numbers(35, 11)),  # noqa: RUF001
        ("Oldest", numbers(25, 1)),
        ("‹ Newer", numbers(50, 26)),  # noqa: RUF001
        ("Newest", numbers(60, 36)),
    ]:
        page.get_by_role("link", name=button).click()
        expect(positions(page)).to_have_text(shown)

    page.get_by_label("Version 2: mean 24.5 of 10 rewards").click()
    expect(positions(page)).to_have_text(numbers(30, 21))
    page.get_by_label("Reward from").fill("27")
    page.keyboard.press("Enter")
    expect(page.locator(".matches")).to_have_text("3 matching")
    page.reload()
    expect(positions(page)).to_have_text(numbers(30, 28))
    page.get_by_label("State").select_option("consumed")
    expect(page.get_by_text("Nothing matches these filters")).to_be_visible()
    page.go_back()
    page.get_by_role("link", name="t6").click()
    expect(page.locator(".member .reward")).to_have_text(numbers(24, 27, 1))
    assert rq.counts(name) == {"consumed": 8, "ready": 52}


def test_the_page_follows_a_live_buffer(rq, viewer, page):
    name = rq.buffer()
    producer, consumer = rq.producer(name), rq.consumer(name, name="trainer", batch_size=2)
    with ThreadPoolExecutor() as pool:
        read = pool.submit(consumer.read)
        page.goto(f"{viewer.url}/#/{name}")
        expect(page.get_by_text("Nothing has been written yet")).to_be_visible()
        expect(page.locator(".note")).to_contain_text(re.compile("trainer waits.*wanted 2"))
        producer.write([experience()])
        expect(positions(page)).to_have_text(["1"])
        expect(page.locator(".figure", has_text="written/s")).to_contain_text(re.compile("[1-9]"))
        producer.write([experience()])
        read.result()
    page.get_by_role("button", name="Show 1 new item").click()
    expect(positions(page)).to_have_text(["2", "1"])


def test_rows_do_not_wait_for_counts_or_charts(rq, viewer, page):
    name = rq.buffer()
    rq.producer(name).write([experience()])
    held = []
    page.route(re.compile(r"/api/.*/(count|charts|staleness)"), lambda route: held.append(route))
    page.goto(f"{viewer.url}/#/{name}?state=ready")
    expect(positions(page)).to_have_text(["1"])
    expect(page.locator(".matches")).to_have_text("counting…")
    for route in held:
        route.abort()


def test_a_group_side_by_side_with_coloured_tokens(rq, viewer, page, rollout):
    name = rq.buffer()
    good = rollout("2+2?", "4 ok", reward=1, logprobs=[0, -6, -1, math.nan], action_mask=[1, 1, 0, 1])
    rq.producer(name).write(
        [good, rollout("2+2?", "五", run=1, reward=0), rollout("2+2?", "?", run=2, reward=math.nan)]
    )
    page.goto(f"{viewer.url}/#/{name}/groups/1")
    expect(page.locator(".shared .text")).to_have_text("2+2?")
    expect(page.locator(".member .tokens")).to_have_text(["4 ok", "五", "?"])
    expect(page.locator(".score")).to_have_text(["1+0.5 vs mean", "0-0.5 vs mean", "NaNreward"])
    assert len({member.bounding_box()["y"] for member in page.locator(".member").all()}) == 1

    tokens = page.locator(".member").first.locator(".token")
    expect(tokens.nth(1)).to_have_attribute("title", re.compile("log-probability -6 "))
    expect(tokens.nth(2)).to_have_attribute("title", re.compile("masked"))
    assert len(set(tokens.evaluate_all("all => all.map(one => getComputedStyle(one).background)"))) == 4


def test_rollout_text_stays_text(rq, viewer, page, rollout):
    name, tasks = rq.buffer(), rq.buffer(kind="task")
    fields = {
        "prompt_text": MARKUP,
        "response_text": f"{MARKUP}\u202e",
        "truncate_status": MARKUP,
        "info": {MARKUP: MARKUP},
        "messages": [{"role": MARKUP, "content": MARKUP}, [MARKUP], None],
    }
    rq.producer(name).write([rollout(MARKUP, MARKUP, task=MARKUP, run=run, **fields) for run in range(2)])
    rq.producer(tasks).write([{MARKUP: MARKUP}])
    for address, place in {
        name: "td.task",
        f"{name}/groups/1": ".tokens",
        f"{name}/items/1?view=text": "[data-part=response]",
        f"{tasks}/items/1": "[data-part=task]",
    }.items():
        page.goto(f"{viewer.url}/#/{address}")
        expect(page.locator(place).first).to_contain_text(MARKUP)
        page.locator("details").evaluate_all("all => all.forEach(one => { one.open = true })")
        expect(page.locator("details:not(:has(> div))")).to_have_count(0)
        expect(page.locator("main :is(img, script, a:not([href^='#'])[href])")).to_have_count(0)
        assert "\u202e" not in page.locator("main").inner_text()
    assert page.evaluate("window.ran") is None

    # Should a later change try to, the browser will not let it.
    assert not page.problems
    with pytest.raises(Error, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")
    page.close()
    page.problems.clear()


def test_pairs_long_rollouts_and_items_that_do_not_decode(rq, viewer, page, rollout, tokenizer):
    name = rq.buffer()
    producer = rq.producer(name)
    pair = {"chosen": tokenizer.encode("yes").ids, "rejected": tokenizer.encode("no").ids}
    producer.write([rollout("well?", "", task="pair", **pair), rollout("go", "word " * 900, task="long")])
    write_undecodable(producer, experience())

    page.goto(f"{viewer.url}/#/{name}")
    expect(page.locator("td.preview").first).to_contain_text("does not decode")
    page.get_by_role("link", name="1", exact=True).click()
    expect(page.locator(".pair .text")).to_have_text(["yes", "no"])
    page.get_by_role("link", name="Next").click()
    page.get_by_role("button", name="Show more (2,500 left)").click()
    expect(page.get_by_role("button", name="Show more (500 left)")).to_be_visible()
    expect(page.locator(".tokens")).to_have_text("word " * 800)
    page.reload()
    page.get_by_role("button", name="Skip to the end").click()
    expect(page.locator(".tokens")).to_have_text("word " * 400 + "500 tokens skipped" + "word " * 400)
    page.get_by_role("link", name="Next").click()
    expect(page.get_by_role("alert")).to_contain_text("format version 99")


def test_an_outage_an_empty_service_and_no_tokenizer(nats, page, tmp_path):
    prefix = unique()
    with Service(url=nats.url, prefix=prefix) as rq, Viewer(rq, tmp_path) as viewer:
        page.goto(viewer.url)
        expect(page.get_by_role("alert")).to_contain_text("no rollq worker is running")
        with Worker(nats.url, f"sqlite:///{tmp_path}/rollq.db", prefix=prefix):
            expect(page.get_by_text("No buffers yet")).to_be_visible()
            expect(page.get_by_role("alert")).to_have_count(0)
            name = rq.buffer()
            rq.producer(name).write([experience()])
            page.goto(f"{viewer.url}/#/{name}/items/1")
            expect(page.locator(".tokens .token")).to_have_text(["0", "1", "2", "3"])
            expect(page.locator(".note")).to_contain_text("--tokenizer")
