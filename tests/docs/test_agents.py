"""The programs of docs/agents.md run as printed."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rollq
from tests.docs.pages import blocks


def test_the_agent_is_trained_is_evaluated_and_is_rolled_back(open_page, tmp_path, monkeypatch, capsys):
    page = open_page("agents.md", "search-1", "secrets", "exam")
    page.text = page.text.replace("group_size=4", "group_size=2").replace("episodes=4", "episodes=1")
    declare, explorer, trainer, evaluations, rollback = blocks(page.text)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    page.run(declare)

    def train(step):
        """The steps that the trainer printed."""
        monkeypatch.setattr(sys, "argv", ["trainer.py", str(step)])
        with ThreadPoolExecutor(1) as pool:
            exploring = pool.submit(exec, explorer, {})
            exploring.add_done_callback(lambda done: done.exception() and experiment.end())
            try:
                exec(trainer, {})
            except BaseException:
                experiment.end()
                raise
            exploring.result()
        return list(map(int, re.findall(r"step (\d+): reward", capsys.readouterr().out)))

    def evaluated():
        page.run(evaluations)
        return list(map(int, re.findall(r"step (\d+): 7 of 7 episodes", capsys.readouterr().out)))

    with rollq.Experiment(page.buffers["search-1"]) as experiment, rollq.Admin() as admin:
        assert train(0) == list(range(1, 16))
        assert evaluated() == [5, 10, 15]
        # Three turns are one sequence, in which only the guesses are trained on.
        masks = {tuple(one.action_mask.tolist()) for one in admin.query(experiment.name, limit=None)}
        assert masks == {(True,), (True, False, True), (True, False, True, False, True)}
        # Only the start and the tool's replies come before a guess, so the rows of the guesses stay zero.
        moved = torch.load("step-15.pt").any(1)
        assert moved[7:].any()
        assert not moved[:7].any()
        with pytest.raises(rollq.InvalidInput, match="has a checkpoint of step 15"):
            experiment.trainer(0)

        page.run(rollback)
        assert evaluated() == [5, 10]
        with pytest.raises(rollq.InvalidInput, match="15"):
            experiment.trainer(15)
        assert train(10) == list(range(11, 16))
        assert evaluated() == [5, 10, 15]
        assert [one.step for one in experiment.history().versions if one.revoked] == list(range(11, 16))
