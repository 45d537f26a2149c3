"""The pages while their buffer changes, and while their reader moves between them."""

import re

from playwright.sync_api import expect

from rollq import BufferConfig
from tests.support.processes import Nats, Worker
from tests.support.service import Service, experience
from tests.ui.browsers import numbers, positions
from tests.ui.support import Viewer, on_both_databases


def test_a_buffer_that_is_declared_again_starts_afresh(rq, viewer, page):
    name = rq.filled(3)
    page.goto(f"{viewer.url}/#/{name}")
    expect(positions(page)).to_have_count(3)
    # While an item is open the list is only kept, and must notice when it is shown again.
    page.get_by_role("link", name="2", exact=True).click()
    expect(page.locator("h1")).to_have_text("Item 2")
    rq.admin.delete_buffer(name)
    rq.producer(BufferConfig(name=name)).write([experience(response_text="new")] * 3)
    expect(page.get_by_role("status")).to_contain_text("its name now belongs to another")
    page.go_back()
    expect(page.locator("td.preview")).to_have_text(["new"] * 3)


def test_a_buffer_that_is_deleted_while_open_is_said_to_be_deleted(rq, viewer, page):
    for path, loaded in {"": ".items", "/groups/1": ".member", "/task?task_id=t": ".summary table"}.items():
        name = rq.buffer()
        rq.producer(name).write([experience(task="t")])
        page.goto(f"{viewer.url}/#/{name}{path}")
        expect(page.locator(loaded)).to_be_visible()
        rq.admin.delete_buffer(name)
        expect(page.get_by_role("alert")).to_have_text(f"The buffer {name} has been deleted.")
    page.goto(f"{viewer.url}/#/never-there")
    expect(page.get_by_role("alert")).to_contain_text(re.compile("^(?!.*deleted).*never-there"))


def test_outages_end_by_themselves(page, tmp_path):
    with Nats(tmp_path) as nats, Service(url=nats.url) as rq, Viewer(rq, tmp_path, "--timeout", 1) as viewer:
        page.goto(viewer.url)
        expect(page.get_by_role("alert")).to_contain_text("no rollq worker is running")
        with Worker(nats.url, f"sqlite:///{tmp_path}/rollq.db"):
            expect(page.get_by_text("No buffers yet")).to_be_visible()
            name = rq.filled(30)
            page.goto(f"{viewer.url}/#/{name}")
            expect(positions(page)).to_have_count(25)
            nats.stop()
            page.get_by_role("link", name="Older").click()
            expect(page.locator(".rows").get_by_role("alert")).to_contain_text("NATS")
            nats.start()
            expect(positions(page)).to_have_text(numbers(5, 1))
            expect(page.get_by_role("alert")).to_have_count(0)

            expect(page.locator("td.preview").first).to_have_text("ids 1 2 3")
            page.get_by_role("link", name="1", exact=True).click()
            expect(page.locator(".tokens .token")).to_have_text(["0", "1", "2", "3"])
            expect(page.get_by_text("--tokenizer")).to_be_visible()
            rq.producer(name).write([experience(messages=[{"role": "user", "content": "Only the history"}])])
            page.goto(f"{viewer.url}/#/{name}/items/31")
            expect(page.locator("[data-part=response] .token")).to_have_text(["1", "2", "3"])


def test_a_viewer_with_credentials_needs_its_token(page, tmp_path):
    with (
        Nats(tmp_path, 'authorization { token: "for-tests" }') as nats,
        Worker(nats.url, f"sqlite:///{tmp_path}/rollq.db", token="for-tests"),
        Service(url=nats.url, token="for-tests") as rq,
        Viewer(rq, tmp_path) as viewer,
    ):
        name = rq.filled(2)
        for query in ("", f"{viewer.query}x", "?token=五"):
            page.goto(f"{viewer.url}/{query}")
            expect(page.get_by_role("alert")).to_contain_text("needs its token")
        assert page.request.get(f"{viewer.url}/api/buffers/{name}/items/1").status == 403
        page.goto(f"{viewer.url}/{viewer.query}#/{name}")
        expect(positions(page)).to_have_text(["2", "1"])
        assert (page.url, page.context.cookies()) == (f"{viewer.url}/#/{name}", [])
        other_tab = page.context.new_page()
        other_tab.goto(page.url)
        expect(positions(other_tab)).to_have_text(["2", "1"])


@on_both_databases
def test_what_retention_deletes_is_said_to_be_deleted(rq, viewer, page):
    name = rq.buffer(retention_bytes=0)
    rq.producer(name).write([experience(task=run // 4, run=run, reward=run) for run in range(9)])
    page.goto(f"{viewer.url}/#/{name}")
    page.locator("td.task a").last.click()
    expect(page.locator(".member")).to_have_count(4)
    rq.admin.discard(name, position_max=4)
    expect(page.get_by_role("status")).to_contain_text("Retention has deleted this group")
    expect(page.locator(".member .state")).to_have_text(["deleted"] * 4)
    page.go_back()
    expect(page.locator(".items [data-state=deleted]")).to_have_count(4)
    expect(page.locator(".figure", has_text="deleted")).to_contain_text("4")
    page.get_by_role("button", name="Refresh the list").click()
    expect(positions(page)).to_have_text(numbers(9, 5))

    page.goto(f"{viewer.url}/#/{name}/items/9")
    expect(page.locator("h1")).to_have_text("Item 9")
    rq.admin.discard(name, positions=[9])
    expect(page.locator("main")).to_contain_text(re.compile("(R|r)etention has deleted (this item|it)"))
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("retention has deleted it")


def test_counts_news_and_charts_follow_the_buffer(rq, viewer, page):
    name = rq.filled(100)
    page.goto(f"{viewer.url}/#/{name}?state=ready&model_version_max=99")
    expect(page.locator(".matches")).to_have_text("100 matching")
    expect(page.get_by_text("No rewards")).to_be_visible()
    # These rewards change none of the buffer's counts.
    rq.consumer(name, reader="judge", batch_size=100).read().set(reward=[1.0] * 100)
    expect(page.locator(".items .reward")).to_have_text(["1"] * 25)
    expect(page.locator(".plot .line")).to_be_attached()

    rq.consumer(name, batch_size=60).read().ack()
    expect(page.locator(".matches")).to_have_text("40 matching")
    rq.producer(name).write([experience(100)] * 20 + [experience(7)] * 2)
    page.get_by_role("button", name="Show 2 new items").click()
    expect(positions(page)).to_have_text(["122", "121", *numbers(100, 78)])


def test_the_way_back_leads_to_the_same_rows_and_filters(rq, viewer, page):
    name = rq.buffer()
    producer = rq.producer(name)
    producer.write([experience(reward=n % 2) for n in range(80)])
    page.goto(f"{viewer.url}/#/{name}?reward_min=1")
    expect(page.locator(".plot")).to_have_count(3)
    for way_back in (page.go_back, page.locator("#trail a").click):
        row = page.get_by_role("link", name="34", exact=True)
        row.scroll_into_view_if_needed()
        assert (scrolled := page.evaluate("scrollY")) > 0
        row.click()
        expect(page.locator("h1")).to_have_text("Item 34")
        producer.write([experience(reward=1)])
        way_back()
        expect(positions(page)).to_have_text(numbers(80, 32, -2))
        assert page.evaluate("scrollY") == scrolled

    # An address of its own is enough to keep the filters.
    page.get_by_role("link", name="80", exact=True).click()
    expect(page.locator("h1")).to_have_text("Item 80")
    page.reload()
    # Next goes down the list, here as in a sorted one.
    page.get_by_role("link", name="Next").click()
    expect(page.locator("h1")).to_have_text("Item 78")
    above = page.get_by_role("link", name="Previous")
    above.focus()
    for position in (80, 81, 82):
        expect(above).to_be_enabled()
        page.keyboard.press("Enter")
        expect(page.locator("h1")).to_have_text(f"Item {position}")
    expect(page.get_by_role("link", name="Next")).to_be_enabled()
    expect(above).to_be_disabled()
    page.locator("#trail a").click()
    expect(page.get_by_label("Reward from")).to_have_value("1")


def test_back_from_older_rows_shows_the_rows_that_were_left(rq, viewer, page):
    name = rq.filled(30)
    for newest, (sort, onwards) in enumerate({"": "Older", "?sort=-model_version": "Next"}.items(), 30):
        page.goto(f"{viewer.url}/#/{name}{sort}")
        expect(positions(page)).to_have_text(numbers(newest, newest - 24))
        page.get_by_role("link", name=onwards).click()
        expect(positions(page)).to_have_text(numbers(newest - 25, 1))
        rq.producer(name).write([experience(newest)])
        page.go_back()
        expect(positions(page)).to_have_text(numbers(newest, newest - 24))
        page.get_by_role("button", name="Show 1 new item").click()
        expect(positions(page)).to_have_text(numbers(newest + 1, newest - 23))


def test_paging_keeps_what_was_just_typed_and_the_focus(rq, viewer, page):
    page.goto(f"{viewer.url}/#/{rq.filled(70)}")
    expect(positions(page)).to_have_count(25)
    page.get_by_label("Version from").press_sequentially("10")
    page.get_by_role("link", name="Oldest").click()
    expect(positions(page)).to_have_text(numbers(35, 11))

    page.get_by_role("link", name="Newest").click()
    expect(positions(page)).to_have_text(numbers(70, 46))
    page.get_by_role("link", name="Older").focus()
    for shown in (numbers(45, 21), numbers(20, 11)):
        page.keyboard.press("Enter")
        expect(positions(page)).to_have_text(shown)
    expect(page.get_by_role("link", name="Older")).to_be_focused()


def test_right_to_left_text_is_cut_at_its_end(rq, viewer, page):
    name, words = rq.buffer(), "שלום עולם " * 12
    rq.producer(name).write([experience(task=words, response_text=lead + words * 2) for lead in ("", "A: ")])
    page.set_viewport_size({"width": 1000, "height": 900})
    page.goto(f"{viewer.url}/#/{name}")
    expect(page.locator(".items .one-line")).to_have_count(4)
    is_shown = """(lines, index) => lines.map((line) => {
        const range = new Range(), text = line.firstChild, at = (index + text.length) % text.length;
        range.setStart(text, at);
        range.setEnd(text, at + 1);
        const [letter, box] = [range, line].map((one) => one.getBoundingClientRect());
        return letter.left > box.left - 1 && letter.right < box.right + 1 && letter.bottom < box.bottom + 1;
    })"""
    assert page.locator(".items .one-line").evaluate_all(is_shown, 3) == [True] * 4
    assert page.locator(".items .one-line").evaluate_all(is_shown, -2) == [False] * 4
