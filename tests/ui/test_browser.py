"""What the pages show."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import pytest
from playwright.sync_api import Error, expect

from rollq import Pace, Pipeline
from tests.support.service import experience
from tests.ui.browsers import numbers, positions
from tests.ui.support import on_both_databases, write_undecodable

MARKUP = '</td><img src=x onerror="window.ran=1"><script>window.ran=1</script><a href="//x.test">'


@on_both_databases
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

    page.get_by_label("Version 2: mean 24.5 of 10 runs").click()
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
        "fields": {"own": MARKUP},
        "source": MARKUP,
        "messages": [
            {
                "role": MARKUP,
                "content": MARKUP,
                "tool_calls": [{"name": MARKUP, "arguments": {MARKUP: MARKUP}}],
            },
            [MARKUP],
            None,
        ],
    }
    rq.producer(name).write([rollout(MARKUP, MARKUP, task=MARKUP, run=run, **fields) for run in range(2)])
    rq.producer(tasks).write([{MARKUP: MARKUP}])
    for address, place in {
        name: "td.task",
        f"{name}/groups/1?view=tokens": ".tokens",
        f"{name}/items/1?view=text": "[data-part=response]",
        f"{name}/task?{urlencode({'task_id': MARKUP, 'source': MARKUP})}": ".task-top .text",
        f"{name}?{urlencode({'contains': MARKUP})}": "mark",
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
    with pytest.raises(Error, match=r"TrustedHTML|Sink type mismatch"):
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
    page.get_by_role("link", name="Previous").click()
    page.get_by_role("button", name="Show more (2,500 left)").click()
    expect(page.get_by_role("button", name="Show more (500 left)")).to_be_visible()
    expect(page.locator(".tokens")).to_have_text("word " * 800)
    page.reload()
    page.get_by_role("button", name="Skip to the end").click()
    expect(page.locator(".tokens")).to_have_text("word " * 400 + "500 tokens skipped" + "word " * 400)
    page.get_by_role("link", name="Previous").click()
    expect(page.get_by_role("alert")).to_contain_text("format version 99")


def test_runs_are_compared_by_their_last_steps_as_in_the_pipeline(rq, viewer, page):
    name, runs = rq.buffer(), [(1, 1), (1, 1), (2, 0.5), (8, 0)]
    steps = [
        experience(task="t", run=run, step=step, reward=reward)
        for run, (length, reward) in enumerate(runs)
        for step in reversed(range(length))
    ]
    with Pipeline(name, advantage_fn="step_wise_grpo", **rq.options) as pipeline:
        pipeline.process(steps)
    page.goto(f"{viewer.url}/#/{name}/groups/1")
    expect(page.get_by_text("mean reward 0.625")).to_be_visible()
    members = page.locator(".member")
    expect(members.nth(3).locator(".step header")).to_contain_text([f"step {n}" for n in range(8)])
    expect(members.nth(2)).to_contain_text("advantage -0.26")
    expect(members.nth(2).locator("[data-sign='-1']")).to_have_text("-0.125 vs mean")
    assert len({member.bounding_box()["y"] for member in members.all()}) == 1
    rq.consumer(name, name="trainer", groups=1).read()
    page.goto(f"{viewer.url}/#/{name}?consumer=trainer&batch=1")
    expect(page.locator(".batch")).to_contain_text("mean reward 0.625")

    rq.producer(name).write([experience(task="u", reward=reward) for reward in (0.1, 0.1, 0.1, 9)])
    page.goto(f"{viewer.url}/#/{name}/groups/13")
    expect(page.get_by_text("mean reward 2.325")).to_be_visible()
    rq.admin.discard(name, reward_min=9)
    expect(page.locator(".score")).to_have_text(["0.10 vs mean"] * 3 + ["9not in the mean"])
    expect(page.locator("[data-sign='0']")).to_have_count(3)


def test_steps_show_what_they_add_with_tool_calls_formatted(rq, viewer, page):
    name = rq.buffer()
    call = {
        "function": {"name": "python", "arguments": json.dumps({"code": "a = 1\nprint(a)", "timeout": 5})}
    }
    turns = [
        {"role": "user", "content": "Count."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "name": "python", "content": "1"},
        {"role": "assistant", "content": 'One. <tool_call>{"name": "stop", "arguments": {}}</tool_call>'},
    ]
    steps = [experience(task="t", step=n, messages=turns[: 2 * n + 2]) for n in range(12)]
    rq.producer(name).write([*steps, experience(task="t", run=1, messages=turns[:1])])
    page.goto(f"{viewer.url}/#/{name}/groups/1")
    expect(page.locator(".shared .text")).to_have_text("Count.")
    labels = ["assistant calls python", "tool: python", "assistant", "assistant calls stop"]
    expect(page.locator(".member .label")).to_have_text(labels)
    assert page.locator("[data-call] .text").first.inner_text() == "code:\n  a = 1\n  print(a)\ntimeout: 5"
    page.get_by_role("link", name="Later steps").click()
    expect(page.locator(".step header")).to_contain_text(["step 10", "step 11"])


def test_no_page_of_a_large_group_is_empty(rq, viewer, page):
    name, lengths = rq.buffer(), [12] * 15 + [1] + [2] * 4
    steps = [
        experience(task="t", run=run, step=n) for run, length in enumerate(lengths) for n in range(length)
    ]
    rq.producer(name).write(steps)
    page.goto(f"{viewer.url}/#/{name}/groups/1?view=text")
    page.get_by_role("link", name="Later steps").click()
    expect(page.locator(".member").last).to_contain_text("It has ended before these steps")
    page.get_by_role("link", name="Later runs").click()
    expect(page.locator(".step header")).to_contain_text(["step 0", "step 1"] * 4)
    page.get_by_role("link", name="Earlier runs").click()
    expect(page.locator(".step")).to_have_count(151)
    page.goto(f"{viewer.url}/#/{name}/groups/1?view=text&start=99&step=99")
    expect(page.locator(".step")).to_have_count(8)


def test_a_response_is_shown_even_if_it_is_only_in_the_tokens(rq, viewer, page, rollout):
    name, call = rq.buffer(), {"role": "assistant", "tool_calls": [{"name": "add", "arguments": "{}"}]}
    history = [{"role": "user", "content": "2+2?"}, call, {"role": "tool", "content": "4"}]
    whole = [*history, {"role": "assistant", "content": "Four"}]
    items = [rollout("2+2?", "It is 4", messages=history), rollout("2+2?", "Four<end>", messages=whole)]
    rq.producer(name).write([*items, rollout("3+3?", "Only tokens")])
    page.goto(f"{viewer.url}/#/{name}")
    expect(page.locator("td.preview")).to_have_text(["Only tokens", "Four", "It is 4"])
    page.goto(f"{viewer.url}/#/{name}/items/1")
    expect(page.locator(".member .text")).to_have_text(["2+2?", "", "4", "It is 4"])
    page.goto(f"{viewer.url}/#/{name}/items/2")
    expect(page.locator(".member .text")).to_have_text(["2+2?", "", "4", "Four"])


def test_rewards_that_differ_read_differently(rq, viewer, page):
    for rewards in (["100.04", "100.01"], ["0.50002", "0.50001"], ["2000000.5", "2000001"]):
        name = rq.buffer()
        rq.producer(name).write([experience(task="t", reward=float(one)) for one in rewards])
        page.goto(f"{viewer.url}/#/{name}")
        expect(page.locator(".items .reward")).to_have_text(rewards[::-1])
        page.locator("td.task a").first.click()
        expect(page.locator(".score .reward")).to_have_text(rewards)


def test_custom_and_late_fields_are_listed_and_colour_the_tokens(rq, viewer, page, rollout):
    name = rq.buffer()
    rq.producer(name).write([rollout("ab", "cde", fields={"entropy": [0, 0, 1, 2.0, 4], "seed": 7})])
    page.goto(f"{viewer.url}/#/{name}/items/1")
    expect(page.locator("[data-part=fields] dd")).to_have_text(["per token, 0 to 4", "7"])
    rq.consumer(name, reader="judge", batch_size=1).read().set(kl=[[-1.0, 0.0, 0.5]], reward=[3.0])
    expect(page.locator("dt:has(.badge)")).to_have_text(["kllate", "rewardlate"])

    tokens = page.locator("[data-part=response] .token")
    for field, heats in {"kl": ["1.00", "0.00", "0.50"], "entropy": ["0.25", "0.50", "1.00"]}.items():
        page.get_by_label("Colour by").select_option(field)
        for index, heat in enumerate(heats):
            expect(tokens.nth(index)).to_have_css("--heat", heat)
    expect(tokens.first).to_have_attribute("title", re.compile("entropy 1 · kl -1"))


@on_both_databases
def test_readers_sources_slots_waste_and_batches(rq, viewer, page):
    name = rq.buffer(mix={"math": 3, "code": 1}, pace=Pace(groups_per_version=4, max_staleness=1))
    math_, code = (rq.producer(name, source=source) for source in ("math", "code"))
    math_.write([experience(task=f"m{n}", reward=n) for n in range(4)])
    code.write([experience(task="c", reward=1)])
    rq.admin.discard(name, positions=[4])
    rq.consumer(name, name="tail", reader="audit", batch_size=1).read().ack()
    batch = rq.consumer(name, name="trainer", groups=4).read(model_version=0)
    with math_.reserve(0), math_.reserve(1), code.reserve(1):
        page.goto(f"{viewer.url}/#/{name}")
        for title, rows in {
            "Readers": [["audit", "", "3", "1"]],
            "Sources": [["math", "", "75%", "75%", "0"], ["code", "", "25%", "25%", "0"]],
            "Open slots": [["version 0", "", "1", re.compile("s")], ["version 1", "", "2", re.compile("s")]],
        }.items():
            cells = page.locator(".panel", has=page.get_by_role("heading", name=title)).locator("td")
            expect(cells).to_have_text([cell for row in rows for cell in row])
    expect(page.locator(".figure", has_text="wasted")).to_contain_text("20%")
    expect(page.locator(".items td.source")).to_have_text(["code", *["math"] * 4])

    page.locator("tr", has_text="trainer").get_by_role("link", name="batch 1").click()
    expect(positions(page)).to_have_text(["5", "3", "2", "1"])
    expect(page.locator(".batch")).to_contain_text(re.compile("not acknowledged yet.*mean reward 1"))
    batch.ack()
    expect(page.locator(".batch .badge").first).to_have_text("acknowledged")
    page.get_by_label("Source", exact=True).fill("code")
    page.keyboard.press("Enter")
    expect(positions(page)).to_have_text(["5"])
    page.get_by_role("link", name="Later batch").click()
    expect(page.get_by_role("alert")).to_have_text("batch 2 of 'trainer' has not been read yet")
    page.locator("tr", has_text="tail (audit)").get_by_role("link", name="batch 1").click()
    expect(positions(page)).to_have_text(["1"])


@on_both_databases
def test_sorting_pages_through_ties_and_puts_missing_rewards_last(rq, viewer, page):
    name, rewards = rq.buffer(), [None, math.nan, *(n % 3 for n in range(38))]
    rq.producer(name).write([experience(-n, reward=one, length=n + 2) for n, one in enumerate(rewards)])
    best = [*numbers(5, 38, 3), *numbers(4, 40, 3), *numbers(3, 39, 3), "1", "2"]
    page.goto(f"{viewer.url}/#/{name}")
    for link, shown in [
        ("Tokens", numbers(40, 16)),
        ("Version", numbers(1, 25, 1)),
        ("Version", numbers(40, 16)),
        ("Reward", best[:25]),
        ("Next", best[25:]),
        ("Previous", best[:25]),
        ("Last", best[-25:]),
    ]:
        page.locator(".list").get_by_role("link", name=link).click()
        expect(positions(page)).to_have_text(shown)
    page.get_by_role("link", name="39", exact=True).click()
    page.get_by_role("link", name="Next").click()
    expect(page.locator("h1")).to_have_text("Item 1")


def band(page):
    """The lowest and highest reward that the band covers, read off the axis, and the axis's labels."""
    plot = page.locator(".plot:has(.band)")
    labels = plot.locator("text.y").all_text_contents()
    bottom, *_, top = (float(line.get_attribute("y1")) for line in plot.locator(".grid").all())
    xs, ys = zip(
        *(map(float, one.split(",")) for one in plot.locator(".band").get_attribute("points").split()),
        strict=True,
    )
    assert max(xs) > min(xs)
    assert top - 0.01 <= min(ys) < max(ys) <= bottom + 0.01
    low, high = float(labels[0]), float(labels[-1])
    return [low + (bottom - y) / (bottom - top) * (high - low) for y in (max(ys), min(ys))], labels


def test_the_axis_holds_the_band_and_its_labels_differ(rq, viewer, page):
    for rewards, expected in [
        ([[1, 0, 1, 1]], [0.25, 1.25]),
        ([[1, 0, 1, 1], [0.5, 0.5]], [0.25, 1.25]),
        ([[0.5001], [0.5002], [0.5003]], [0.5001, 0.5003]),
    ]:
        name = rq.buffer()
        rq.producer(name).write([experience(n, reward=one) for n, some in enumerate(rewards) for one in some])
        page.goto(f"{viewer.url}/#/{name}")
        expect(page.locator("h1")).to_have_text(name)
        expect(page.locator(".band")).to_be_attached()
        covered, labels = band(page)
        assert covered == pytest.approx(expected)
        assert len(set(labels)) == len(labels)


def test_a_large_buffer_is_sampled_and_says_when_it_is_scanned(rq, viewer, page):
    name = rq.buffer()
    ten = [experience(reward=float(n)) for n in range(9)] + [experience()]
    rq.producer(name).write(ten * 1200)
    page.add_init_script("""
        window.said = [];
        const note = ({ addedNodes }) => addedNodes.forEach((node) => said.push(node.data));
        const observer = new MutationObserver((changes) => changes.forEach(note));
        observer.observe(document, { childList: true, subtree: true });
    """)
    page.goto(f"{viewer.url}/#/{name}?sort=-reward")
    expect(positions(page)).to_have_text(numbers(9, 249, 10))
    assert "scanning, 0%" in page.evaluate("said")
    caption = page.locator("figcaption").first
    expect(caption).to_have_text("Sampled: 5,000 of 12,000 experiences · 1,200 without a finite reward")

    rq.admin.discard(name, position_min=2, position_max=6501)
    rq.admin.update_buffer(name, retention_bytes=0)
    expect(caption).to_contain_text(re.compile(r"Sampled: (5,0|4,9)\d\d of 5,500"))
    expect(page.locator(".figure", has_text="deleted")).to_contain_text("6,500")


def test_a_group_is_as_stale_as_its_oldest_member(rq, viewer, page):
    name = rq.buffer()
    producer = rq.producer(name)
    producer.write([experience(9 if run else 1, task=task, run=run) for task in range(4) for run in range(4)])
    with ThreadPoolExecutor() as pool:
        read = pool.submit(rq.consumer(name, groups=1).read, min_model_version=5)
        page.goto(f"{viewer.url}/#/{name}")
        note = "4 groups below model version 5 (a group is as stale as its oldest member)"
        expect(page.locator(".notes")).to_contain_text(note)
        expect(page.locator("figcaption").last).to_contain_text("as stale as its oldest member")
        producer.write([experience(9, task="fresh")])
        read.result()
    page.goto(f"{viewer.url}/#/{name}/groups/1")
    expect(page.get_by_text(re.compile("versions 1.9: as stale as its oldest member"))).to_be_visible()
