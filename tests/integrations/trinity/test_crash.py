"""Trinity-RFT's pipeline and trainer as Ray actors, from YAML."""

import json

import pytest

from tests.integrations.trinity.engine import trained
from tests.integrations.trinity.experiment import PLUGINS, write_yaml
from tests.support.service import eventually, unique


@pytest.mark.timeout(900)
def test_after_sigkill_the_same_batches_and_tasks_come_again_unlike_from_the_queue(
    ray_job, rq_sqlite, tmp_path
):
    tasks, rollouts = rq_sqlite.buffer(kind="task"), unique()
    rq_sqlite.producer(tasks).write([{"question": number} for number in range(14)])
    path = "{url}?prefix={prefix}".format(**rq_sqlite.options)
    taskset = {"name": tasks, "storage_type": "rollq", "path": path}
    usual = {"buffer.explorer_input.taskset": taskset, "explorer.name": "scout"}
    buffers = {
        "rollq": {"name": rollouts, "storage_type": "rollq", "path": path},
        "queue": {"name": rollouts, "storage_type": "queue"},
    }
    files = [
        write_yaml(tmp_path, name, usual | {"buffer.trainer_input.experience_buffer": buffer})
        for name, buffer in buffers.items()
    ]
    folders = {name: tmp_path / "tests" / name for name in buffers}

    def life(last_step, faults, last_trained):
        for folder in folders.values():
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "faults.json").write_text(json.dumps(faults))
        with ray_job(
            "tests.integrations.trinity.experiment", json.dumps(last_step), *files, env=PLUGINS
        ) as job:
            explored = {
                name: json.loads(job.wait_for(rf"explored {name} (.*)\n", 400)[1]) for name in buffers
            }
            for log in (folder / "trained.jsonl" for folder in folders.values()):
                eventually(lambda log=log: log.exists() and f"[{last_trained}, [[" in log.read_text(), 120)
        return explored["rollq"], {name: trained(folder) for name, folder in folders.items()}

    # The trainer has saved step 2 and dies in step 4. The explorer has saved step 3 and dies after step 5.
    tasks_before, before = life(5, {"hang_in": 4}, 4)
    stored = [one.tokens.tolist() for one in rq_sqlite.admin.query(rollouts)]
    assert rq_sqlite.admin.stats(rollouts).writer_names == ["tests/rollq/scout"]
    tasks_after, after = life(None, {}, 6)

    assert tasks_after == {str(step): [2 * step - 2, 2 * step - 1] for step in range(4, 8)}
    assert [tasks_after[step] for step in "45"] == [tasks_before[step] for step in "45"]
    assert list(after["rollq"]) == [3, 4, 5, 6, 7]
    assert [after["rollq"][step] for step in (3, 4, 5)] == [
        before["rollq"][3],
        before["rollq"][4],
        stored[16:],
    ]
    assert rq_sqlite.counts(rollouts) == {"consumed": 7 * 4}

    def questions(name):
        return {tokens[0] for batch in (before[name] | after[name]).values() for tokens in batch}

    assert questions("rollq") == set(range(14))
    assert questions("queue") == set(range(14)) - {4, 5}
    assert not any(batch in before["queue"].values() for batch in after["queue"].values())
