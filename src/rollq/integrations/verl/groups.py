"""A prompt's trajectories, from TransferQueue to experiences and back.

TransferQueue keeps a marker under the prompt's uid, and each trajectory under `{uid}_{session}_{index}`.
"""

from typing import Any

import torch
import transfer_queue as tq
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

from rollq import EID, Experience
from rollq.integrations.storable import Converter

PARTITION = "train"
Tags = dict[str, dict[str, Any]]

# The large columns that an experience has a field for. The others go in its `info`.
_FIELDS = {"rollout_log_probs": "logprobs", "routed_experts": "routed_experts"}


def list_tags() -> Tags:
    return dict(tq.kv_list(PARTITION).get(PARTITION, {}))


def uid_of(key: str) -> str:
    return key.partition("_")[0]


def take_group(uid: str, step: int, tags: Tags, convert: Converter) -> list[Experience]:
    """Copy out the group that was dispatched at `step`. `tags` are those of its trajectories."""
    # Step 1 is trained on rollouts of the weights that have had no step.
    info = {"model_version": step - 1}
    if not tags:
        # verl counts a group towards a batch even if its agent loops returned nothing.
        return [Experience(tokens=torch.zeros(0), prompt_length=0, eid=EID(step, uid), info=info)]
    table = tq.kv_batch_get(keys=list(tags), partition_id=PARTITION)
    columns = {name: _cells(column) for name, column in table.items()}
    group = []
    for row, (key, tag) in enumerate(tags.items()):
        cells = {name: convert(column[row], name) for name, column in columns.items()}
        _, session, index = key.split("_")
        prompt, response = cells.pop("prompts"), cells.pop("responses")
        del cells["input_ids"]
        fields = {field: cells.pop(name) for name, field in _FIELDS.items() if cells.get(name) is not None}
        scores = cells.get("rm_scores")
        group.append(
            Experience(
                eid=EID(step, uid, int(session), int(index)),
                tokens=torch.cat([prompt, response]),
                prompt_length=len(prompt),
                action_mask=cells["response_mask"].bool(),
                reward=None if scores is None else scores.sum().item(),
                info=info | {"tag": convert(tag, "tag"), "columns": cells},
                **fields,
            )
        )
    return group


def _cells(column: Any) -> Any:
    return column.unbind() if isinstance(column, torch.Tensor) else column.tolist()


def put_group(group: list[Experience]) -> Tags:
    """Put a stored group where its agent loops would have, and return its trajectories' tags."""
    eid = group[0].eid
    trajectories = {f"{eid.task}_{one.eid.run}_{one.eid.step}": one for one in group if "tag" in one.info}
    tags = {key: one.info["tag"] for key, one in trajectories.items()}
    if trajectories:
        table = list_of_dict_to_tensordict([_row(one) for one in trajectories.values()])
        tq.kv_batch_put(keys=list(tags), partition_id=PARTITION, fields=table, tags=list(tags.values()))
    # The marker comes last, and has the first dispatch's step, which is how stale the rollouts really are.
    marker = {"is_prompt": True, "status": "finished", "global_steps": eid.batch}
    tq.kv_put(key=eid.task, partition_id=PARTITION, tag=marker)
    return tags


def _row(one: Experience) -> dict[str, Any]:
    return {
        "input_ids": one.tokens,
        "prompts": one.tokens[: one.prompt_length],
        "responses": one.tokens[one.prompt_length :],
        **{name: value for name, field in _FIELDS.items() if (value := getattr(one, field)) is not None},
        **one.info["columns"],
    }
