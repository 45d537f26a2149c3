"""The code of docs/judges.md and docs/pacing.md runs, and does what the text says."""

import pytest

import rollq
from tests.docs.pages import blocks
from tests.support.service import experience, versions


def test_judges_teachers_and_partial_rollouts(open_page, rq_sqlite, capsys):
    page = open_page("judges.md", "rollouts", "episodes")
    explorer, *rest = blocks(page.text)
    page.run(explorer)
    assert rq_sqlite.counts(page.buffers["rollouts"]) == {"held": 8}
    # So that the loops end.
    rq_sqlite.admin.end(page.buffers["rollouts"])

    trained, logged = [], []
    page.run(
        *rest,
        score=lambda rollout: float(rollout.eid.run),
        logprobs=lambda tokens, prompt_length: -tokens[prompt_length:].float(),
        train_step=lambda *tensors: trained.extend(tensor.tolist() for tensor in tensors),
        log_rewards=logged.extend,
    )
    assert trained == [[[1, 2, 3, 0], [1, 2, 3, 1]] * 4, [0, 1] * 4, [[-3, 0], [-3, -1]] * 4]
    assert logged == [0, 1] * 4
    assert capsys.readouterr().out == f"1 {[0.0, 1.0] * 4}\n"
    assert [step.reward for step in rq_sqlite.consumer(page.buffers["episodes"]).read(groups=1)] == [1] * 3


@pytest.fixture
def pacing(open_page):
    return open_page("pacing.md", "paced", "rollouts", "mixed", "replay", "lessons", "varied")


def test_pacing_mixing_and_sampling(pacing, rq_sqlite):
    explorer, trainer = pacing.under("Why pace")
    pacing.run(explorer)
    producer = rq_sqlite.producer(pacing.buffers["paced"])
    with pytest.raises(rollq.BufferFull, match="all 4 places up to version 0 are taken"):
        producer.reserve(0, timeout=0)
    producer.reserve(1, timeout=0).close()
    trained = []
    pacing.run(trainer, train_step=trained.append)
    assert [versions(batch) for batch in trained] == [[0] * 16] * 2

    # These make their own assertions.
    for heading in ("Mixing sources", "Weights", "Token budgets"):
        [block] = pacing.under(heading)
        pacing.run(block)

    pacing.run(*pacing.under("Priorities"))
    assert [one.priority for one in pacing.names["batch"]] == [3, 2]
    assert [one.priority for one in rq_sqlite.consumer(pacing.buffers["replay"]).read(3)] == [1, 0.5, 0.1]


def test_the_check_for_bias(pacing, rq_sqlite, capsys):
    config = rollq.BufferConfig(name=pacing.buffers["rollouts"])
    rq_sqlite.producer(config).write([experience(0, length=9), experience(5, length=3)])
    rq_sqlite.consumer(config).read(1, min_model_version=1).ack()
    pacing.run(*pacing.under("Without a pace"), admin=rq_sqlite.admin)
    assert capsys.readouterr().out.splitlines() == [
        "consumed 1 rollouts of 3.0 tokens on average",
        "stale 1 rollouts of 9.0 tokens on average",
    ]
