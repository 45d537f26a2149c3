"""Finding a cause: by text, by source, by task and by batch."""

import re

from playwright.sync_api import expect

from tests.support.service import experience
from tests.ui.browsers import numbers, positions
from tests.ui.support import on_both_databases, write_undecodable


def columns(page):
    """What the reward chart says of each version."""
    return page.locator(".plot:has(.line) a")


def labels(locator):
    return locator.evaluate_all("all => all.map(one => one.ariaLabel)")


def test_search_finds_text_as_it_was_typed(rq, viewer, page, rollout):
    name, chat = rq.buffer(), [{"role": "assistant", "content": "So I GIVE UP (100%_sure)."}]
    texts = ["Fine. " * 99 + "I give up (100%_sure)", "I give up (100 is sure)"]
    producer = rq.producer(name)
    producer.write([experience(0, response_text=text, reward=1) for text in texts])
    producer.write([experience(1, messages=chat, reward=0), rollout("Well?", "i give up (100%_sure)")])
    write_undecodable(producer, experience())
    assert bool(rq.admin.stats(name).store_bytes)

    page.goto(f"{viewer.url}/#/{name}")
    page.get_by_label("Search in the text").fill("give up (100%_")
    page.keyboard.press("Enter")
    expect(page.locator(".matches")).to_have_text("3 matching")
    assert page.url.endswith("?contains=give+up+%28100%25_")
    page.reload()
    expect(positions(page)).to_have_text(["4", "3", "1"])
    expect(page.locator(".preview mark")).to_have_text(["give up (100%_", "GIVE UP (100%_", "give up (100%_"])
    expect(page.locator("figcaption").first).to_have_text("3 experiences · 1 without a finite reward")

    page.get_by_role("link", name="3", exact=True).click()
    expect(page.locator(".text mark")).to_have_text("GIVE UP (100%_")
    page.get_by_role("link", name="Next").click()
    expect(page.locator("h1")).to_have_text("Item 1")


def test_charts_follow_the_filters_with_a_line_for_each_source(rq, viewer, page):
    name = rq.buffer()
    for source, rewards in {"code": [10, 5], "math": [0.1, 0.6]}.items():
        items = [
            experience(n, task=f"{n}{run}", reward=one) for n, one in enumerate(rewards) for run in (0, 1)
        ]
        rq.producer(name, source=source).write(items)
    page.goto(f"{viewer.url}/#/{name}?sort=reward")
    expect(page.locator(".plot .line")).to_have_count(2)
    assert labels(columns(page))[1] == "Version 1: code 5 of 2 runs, math 0.6 of 2 runs"

    page.locator(".chart .legend").get_by_role("link", name="math").click()
    page.mouse.move(0, 0)
    expect(page.locator("figcaption")).to_contain_text(["4 experiences", "4 experiences", "4 unconsumed"])
    assert labels(columns(page)) == ["Version 0: mean 0.1 of 2 runs", "Version 1: mean 0.6 of 2 runs"]

    # Whatever narrows the list keeps what had narrowed and sorted it before.
    expect(positions(page)).to_have_text(numbers(5, 8, 1))
    columns(page).last.click()
    expect(positions(page)).to_have_text(["7", "8"])
    page.locator(".tile", has_text="ready").click()
    expect(page.get_by_label("State")).to_have_value("ready")
    page.locator(".panel").get_by_role("link", name="code").click()
    expect(positions(page)).to_have_text(["3", "4"])


@on_both_databases
def test_a_task_is_followed_over_the_run(rq, viewer, page):
    name, task = rq.buffer(), "a/b?c #1"
    math, code = (rq.producer(name, source=source) for source in ("math", "code"))
    code.write([experience(task=task, reward=9)])
    for version, rewards in {0: [0, 0], 4: [0, 1], 9: [1, 1]}.items():
        math.write(
            [
                experience(version, task=task, run=run, step=step, reward=reward * step, prompt_text="2+2?")
                for run, reward in enumerate(rewards)
                for step in (0, 1)
            ]
        )
        math.write([experience(version, task="other", reward=5)])
    page.goto(f"{viewer.url}/#/{name}/groups/2")
    page.get_by_role("link", name="This task over the run").click()
    expect(page.locator("h1")).to_have_text(f"Task {task}")
    expect(page.locator(".task-top .text")).to_have_text("2+2?")
    assert [label.split(" of ")[0] for label in labels(columns(page))] == [
        "Version 0: mean 0",
        "Version 4: mean 0.5",
        "Version 9: mean 1",
    ]
    expect(page.locator(".summary tbody tr").nth(1).locator("td")).to_contain_text(
        ["#7", "4", "2", "0.5", "8"]
    )
    page.get_by_role("link", name="#12").click()
    expect(page.locator(".score .reward")).to_have_text(["1", "1"])

    # The buffer's own chart also counts a run once, by the last step that is not discarded.
    rq.admin.discard(name, positions=[15])
    page.goto(f"{viewer.url}/#/{name}?source=math&model_version_min=4&reward_max=1")
    expect(page.locator(".charts .line")).to_be_attached()
    assert labels(columns(page)) == ["Version 4: mean 0.5 of 2 runs", "Version 9: mean 0.5 of 2 runs"]


def test_the_odd_group_of_a_batch_stands_out(rq, viewer, page):
    name = rq.buffer()
    for source, usual in {"math": 0.5, "code": 10}.items():
        rewards = {f"{source}{n}": usual * (1 + n / 50) for n in range(6)}
        rewards["math3"] = 9.0
        items = [
            experience(task=task, run=run, reward=reward, length=900 if (task, run) == ("code4", 1) else 20)
            for task, reward in rewards.items()
            for run in (0, 1)
            if task.startswith(source)
        ]
        rq.producer(name, source=source).write(items)
    (trainer := rq.consumer(name, name="trainer", groups=12)).read()
    page.goto(f"{viewer.url}/#/{name}?consumer=trainer&batch=1")
    code, math = (page.locator(".by-source tbody tr").nth(index).locator("td") for index in (0, 1))
    expect(code).to_have_text(["code", "6", "12", "10.5", "", "93", "", "900"])
    expect(math).to_have_text(["math", "6", "12", "1.937", "", "20", "", "20"])
    odd = page.locator(".by-group tr:nth-child(-n + 2)[data-stands-out]")
    assert sorted(odd.locator("a").all_text_contents()) == ["code4", "math3"]
    assert sorted(page.locator(".by-group [data-odd]").all_text_contents()) == ["460", "9"]
    odd.get_by_role("link", name="math3").click()
    expect(page.locator("h1")).to_have_text("Task math3")

    # Among themselves, groups that have all jumped look usual.
    rq.producer(name, source="code").write([experience(task=n, reward=1 + n % 2) for n in range(12)])
    rq.producer(name, source="code").write([experience(task=n, reward=50) for n in range(12)])
    trainer.read()
    trainer.read()
    page.goto(f"{viewer.url}/#/{name}?consumer=trainer&batch=3")
    expect(page.locator(".by-source td")).to_contain_text(["code", "6", "12", "12", "50"])
    expect(page.locator("[data-stands-out]")).to_have_count(12)

    page.goto(f"{viewer.url}/#/{name}?batch=1")
    expect(page.get_by_role("alert")).to_contain_text("both its consumer and its number")
    expect(page.locator("main")).not_to_contain_text(re.compile("undefined|null"))
