"""What a gateway does, with two clients that stand for two gateways."""

import numpy as np
import pytest

from rollq import InvalidInput
from rollq.worker.api import exploring
from rollq.worker.store.experiments import jobs, journal, journal_rows
from rollq.worker.store.line import Line
from rollq.worker.store.model.experiment import Entry, Journal
from tests.experiments.support import answer


def ask(gateway, key, prompt, response, reply, **matching):
    call = gateway.begin_call(key, repr(prompt).encode(), **matching)
    return call.store(prompt, response, [-1.0] * len(response), reply=reply)


def test_turns_from_any_gateway_are_assembled_by_whoever_finishes(lab):
    experiment, trainer = lab.started(groups_per_step=1)
    one, two = lab.open(experiment.name), lab.open(experiment.name)
    own, harnessed = next(experiment.episodes()), one.deal()
    for episode in (own, harnessed):
        assert ask(one, episode.key, [1, 2], [3], b"a").branch == "first"
        assert ask(two, episode.key, [7], [8], b"b").branch == "conversation"
        assert ask(two, episode.key, [1, 2, 3, 4], [5], b"c").branch is None
    own.add_turn([1, 2, 3, 4, 5], [6], [-1.0])
    late = one.begin_call(own.key, b"late")
    assert own.finish(1.0)
    assert late.store([1], [2], [-1.0], reply=b"") is None
    assert two.finish(harnessed.id, 0.0)
    assert one.finish(harnessed.id, 5.0)
    assert not one.fail(harnessed.id, "too late")
    batch = trainer.read()
    assert [one.tokens.tolist() for one in batch] == [[1, 2, 3, 4, 5, 6], [7, 8], [1, 2, 3, 4, 5], [7, 8]]
    assert (batch.trained_tokens, [one.reward for one in batch]) == (7, [1, 1, 0, 0])


def test_the_first_stored_reply_answers_a_call_and_its_retries(lab):
    experiment, trainer = lab.started(group_size=1, groups_per_step=1)
    episode, large = experiment.deal(), b"r" * 2_000_000
    key, body = episode.key, b"[1]"
    assert ask(experiment, key, [1], [10], b"seen").reply == b"seen"
    # The same request again is a new sample, and a retry is of that one.
    slow = experiment.begin_call(key, body)
    assert slow.reply is None
    assert not ask(experiment, key, [1], [11], large, retry=True).duplicate
    overtaken = slow.store([1], [12], [-1.0], reply=b"unseen" * 300_000)
    assert (overtaken.duplicate, overtaken.reply) == (True, large)
    assert experiment.begin_call(key, body, retry=True).reply == large

    assert ask(experiment, key, [2], [13], b"named", idempotency_key="k").reply == b"named"
    assert ask(experiment, key, [2], [14], b"again", idempotency_key="k").reply == b"named"
    assert experiment.begin_call(key, b"other", idempotency_key="k").reply is None
    assert episode.finish(1.0)
    assert [one.tokens.tolist() for one in trainer.read()] == [[1, 10], [1, 11], [2, 13]]


def test_a_new_call_waits_for_one_commit(lab_clocked, monkeypatch):
    experiment, _ = lab_clocked.started()
    key, commits, conclude = experiment.deal().key, [], Line._conclude

    def counting(line, turn, **options):
        commits.append(any(isinstance(outcome, dict) for outcome in turn.outcomes.values()))
        conclude(line, turn, **options)

    monkeypatch.setattr(exploring, "_NOTE_WITHIN", 60)
    monkeypatch.setattr(Line, "_conclude", counting)
    for prompt in range(3):
        ask(experiment, key, [prompt], [2], b"reply")
    assert sum(commits) == 3


@pytest.fixture
def unnoted(monkeypatch):
    """As if each new call began at a worker that died before its next commit."""
    monkeypatch.setattr(Line, "defer", lambda *_: None)


def test_a_call_whose_note_is_lost_still_meets_its_retry(lab_clocked, unnoted):
    experiment, trainer = lab_clocked.started(group_size=1, groups_per_step=1)
    episode = experiment.deal()
    ask(experiment, episode.key, [1], [2], b"first")
    alone = ask(experiment, episode.key, [1, 2], [3], b"second")
    assert (alone.reply, alone.duplicate, alone.branch) == (b"second", False, None)

    given_up = experiment.begin_call(episode.key, b"[1, 2, 3]")
    ask(experiment, episode.key, [1, 2, 3], [4], b"seen", retry=True)
    overtaken = given_up.store([1, 2, 3], [9], [-1.0], reply=b"unseen")
    assert (overtaken.reply, overtaken.duplicate) == (b"seen", True)

    slow, retry = (experiment.begin_call(episode.key, b"last", retry=one) for one in (False, True))
    assert not slow.store([1, 2, 3, 4], [5], [-1.0], reply=b"early").duplicate
    assert retry.store([1, 2, 3, 4], [9], [-1.0], reply=b"late").reply == b"early"
    assert episode.finish(1.0)
    assert [one.tokens.tolist() for one in trainer.read()] == [[1, 2, 3, 4, 5]]


def test_calls_that_are_alike_and_unnoted_are_samples_of_their_own(lab_clocked, unnoted):
    experiment, trainer = lab_clocked.started(group_size=1, groups_per_step=1)
    episode = experiment.deal()
    calls = [experiment.begin_call(episode.key, b"[1]") for _ in range(3)]
    for token, call in enumerate(calls, 7):
        assert not call.store([1], [token], [-1.0], reply=b"%d" % token).duplicate
    # One that follows an answered call is noted at once, or its retry would get that answer.
    experiment.begin_call(episode.key, b"[1]")
    assert experiment.begin_call(episode.key, b"[1]", retry=True).reply is None
    assert episode.finish(1.0)
    assert [one.tokens.tolist() for one in trainer.read()] == [[1, 7], [1, 8], [1, 9]]


def test_a_turn_is_stored_whole_if_the_one_that_it_builds_on_is_lost(lab_clocked, monkeypatch):
    experiment, trainer = lab_clocked.started(group_size=1, groups_per_step=1)
    episode = experiment.deal()
    ask(experiment, episode.key, [1], [2], b"lost in a failover")
    call, note = experiment.begin_call(episode.key, b"next"), journal.note

    def after_a_failover(ledger, attempt_id, begun):
        monkeypatch.setattr(journal, "note", note)
        [attempt] = jobs.find(ledger, [attempt_id])
        journal_rows.clear(ledger, attempt.job.number, attempt.run, attempt.episode)
        attempt.episode.stored = Journal()
        ledger.track(Entry).flush()
        return note(ledger, attempt_id, begun)

    monkeypatch.setattr(journal, "note", after_a_failover)
    assert call.store([1, 2], [3], [-1.0], reply=b"").branch == "first"
    assert episode.finish(1.0)
    assert [one.tokens.tolist() for one in trainer.read()] == [[1, 2, 3]]


def test_a_key_is_good_only_for_its_open_attempt(lab):
    experiment, _ = lab.started()
    episode, sibling = next(experiment.jobs()).episodes
    key, secret = episode.key, episode.key.rpartition("-")[2]
    assert experiment.check_key(key)
    for wrong in (
        "",
        key[:-1],
        key.replace(episode.id, sibling.id),
        key.replace(secret, "0" * 40),
        episode.id,
    ):
        assert not experiment.check_key(wrong)
        assert experiment.begin_call(wrong, b"") is None
    with pytest.raises(InvalidInput, match="an episode's key is not") as refusal:
        experiment.finish(key)
    assert secret not in f"{refusal.value}{episode!r}{experiment.history()}"

    ask(experiment, key, [1], [2], b"saved")
    episode.save()
    ask(experiment, key, [1, 2], [3], b"not saved")
    episode.fail("crashed")
    assert experiment.begin_call(key, b"") is None
    resumed = experiment.deal()
    assert [one.response_ids.tolist() for one in resumed.turns] == [[2]]
    assert experiment.begin_call(resumed.key, b"[1]", retry=True).reply is None


def test_a_turn_of_a_revoked_version_cancels_its_attempt(lab):
    experiment, trainer = lab.started(groups_per_step=1)
    answer(experiment.deal()), answer(experiment.deal())
    episode = experiment.deal()
    revoked = trainer.publish(trainer.read().step, "1")
    experiment.rollback(0)
    gateway = lab.open(experiment.name)
    assert (gateway.version(revoked.id), gateway.version("default")) == (revoked, None)
    routing = np.zeros((1, 2, 2), np.uint8)
    call = gateway.begin_call(episode.key, b"a")
    assert call.store([1], [2], [-1.0], reply=b"", version=episode.version.id, routed_experts=routing)
    call = gateway.begin_call(episode.key, b"b")
    assert (
        call.store([1], [2], [-1.0], reply=b"", version=[episode.version, revoked.id], routed_experts=routing)
        is None
    )
    assert [(one.id, one.state) for one in experiment.history().attempts] == [(episode.id, "cancelled")]
