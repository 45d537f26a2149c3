"""What an experiment adds to the pages."""

import re

from playwright.sync_api import expect

from tests.experiments.support import Lab, explore, take, train
from tests.ui.browsers import positions
from tests.ui.support import on_both_databases

MARKUP = "<img src=x> engine down"


def cells(page, title):
    return page.locator(".summary", has=page.get_by_role("heading", name=title)).locator("td")


@on_both_databases
def test_the_history_and_a_task_through_the_epochs(rq, viewer, page):
    lab = Lab(rq)
    tasks, held_out = lab.tasks(2), lab.tasks(1, first=50)
    experiment, trainer = lab.started(tasks, epochs=9, max_staleness=0)
    train(experiment, trainer, 1, save=True)
    trainer.evaluate(held_out)
    train(experiment, trainer, 2)
    experiment.rollback(1)
    (trainer := lab.trainer(experiment, 1)).publish(1, "101")
    train(experiment, trainer, 1, offset=100)
    failed, _ = take(experiment, 2)
    failed.fail(MARKUP)

    page.goto(f"{viewer.url}/#/{experiment.name}")
    # The evaluation's episode is not charted, nor is what the rollback discarded.
    expect(page.get_by_label("Version 1: mean 0.5 of 4 runs")).to_be_attached()
    expect(page.get_by_label("Version 2")).to_have_count(0)
    page.get_by_role("link", name="History").click()
    time = re.compile(r"\d")
    expect(cells(page, "Versions")).to_have_text(
        [
            *("2", "current", "batch 4", "102", time),
            *("1", "saved", "batch 1", "101", time),
            *("rolled back to 1", "2 groups discarded", "", "", time),
            *("3", "revoked", "batch 3", "3", time),
            *("2", "revoked", "batch 2", "2", time),
            *("1", "saved", "batch 1", "1", time),
            *("0", "saved", "", "0", time),
        ]
    )
    expect(cells(page, "Evaluations")).to_have_text(["1", held_out, "1 of 1", "0", ""])
    expect(cells(page, "Open episodes")).to_have_text([f"{tasks}:1", tasks, time, "1", "2", time])
    expect(cells(page, "Failed")).to_contain_text([f"{tasks}:1", "failed", MARKUP])

    cells(page, "Evaluations").get_by_role("link", name="1", exact=True).click()
    expect(page.locator("td.task")).to_have_text([f"{held_out}:1"])
    expect(page.get_by_label("Evaluations")).to_have_value("true")
    page.go_back()
    page.get_by_role("link", name="batch 3").click()
    expect(page.locator(".batch .badge").first).to_have_text("undone")
    expect(positions(page)).to_have_count(4)
    page.go_back()
    cells(page, "Failed").get_by_role("link").click()
    expect(page.locator(".summary td:nth-child(2)")).to_have_text(["0", "1", "2"])
    page.get_by_role("link", name=f"Open it in {tasks}").click()
    expect(page.locator("[data-part=task] .text")).to_have_text("0")


def test_an_episode_says_where_it_branched_and_why(rq, viewer, page, tokenizer):
    experiment, _ = Lab(rq).started(1, group_size=1, groups_per_step=1)

    def play(episode):
        def turn(prompt, response, *messages):
            roles = ("user", "assistant") * len(messages)
            chat = [{"role": role} | said for role, said in zip(roles, messages, strict=False)]
            prompt, response = (tokenizer.encode(text).ids for text in (prompt, response))
            episode.add_turn(prompt, response, [-1.0] * len(response), messages=chat)

        ask, more, four = ({"content": text} for text in ("2+2?", "Sure?", "4"))
        thought = four | {"reasoning_content": "Easy"}
        turn("2+2?", "<Easy>4", ask, thought)
        turn("Help", "No", {"content": "Help"}, {"content": "No"})
        turn("2+2?4Sure?", "Yes", ask, four, more, {"content": "Yes"})
        turn(
            "2+2?4Sure?YesOk",
            "Bye",
            ask,
            four,
            more,
            {"content": "Yes"},
            {"content": "Ok"},
            {"content": "Bye"},
        )
        episode.finish(1.0)

    explore(experiment, play)
    page.goto(f"{viewer.url}/#/{experiment.name}/groups/1")
    expect(page.locator(".member > header")).to_contain_text("episode 03 branches")
    expect(page.locator(".step header")).to_contain_text(["turn 1", "turn 2", "2 turns, up to turn 4"])
    other, reasoning = page.locator(".fork").all()
    expect(other).to_have_text(re.compile("^Another conversation began[^.]*.$"))
    expect(reasoning).to_contain_text("left out of the prompt. It parts from branch 0 after 4 tokens.")
    expect(reasoning.locator("mark")).to_have_text(["<Easy>4", "4Sure?YesOkB"])
    expect(page.locator(".step").last.locator(".block .text")).to_have_text(
        ["4", "Sure?", "Yes", "Ok", "Bye"]
    )
