"""The token that tells one start of a training job from the next."""

import sys

from rollq.client.session import new_id


def new_launch() -> str:
    """A token for `Consumer(launch=...)`, which all processes of this start of the job must share.

    If `torch.distributed` is initialised, every rank must call this, and all get the same token.
    """
    token = [new_id()]
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        distributed.broadcast_object_list(token, src=0)
    return token[0]
