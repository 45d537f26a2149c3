"""Telling a TRL run that crashed before its first checkpoint from a new experiment on a used buffer.

Both start without a checkpoint, and under the same consumer's name. So until a run has saved or finished, a
file in its `output_dir` holds its consumer's id.
"""

import contextlib
import inspect
from pathlib import Path

from rollq import Admin, Consumer, InvalidInput, NotAuthorized, UnknownBuffer
from rollq.integrations.experiments import refuse_shared


class Start:
    def __init__(self, consumer: Consumer, output_dir: str) -> None:
        self._consumer = consumer
        self._unsaved = Path(output_dir, "rollq-unsaved")

    def check(self, *, resuming: bool) -> None:
        """Raise if another experiment has trained on the buffer."""
        used = self._used_consumer()
        if used is None or resuming or (self._unsaved.exists() and self._unsaved.read_text() == used):
            return
        raise InvalidInput(
            "this buffer was trained on by an earlier run, whose rollouts a start without a checkpoint would "
            "get again. Go on with train(resume_from_checkpoint=...), give this experiment its own buffer, "
            "or hand this one over with `rollq buffers drop-consumer`"
        )

    def _used_consumer(self) -> str | None:
        """The consumer's id, if it has been served a batch."""
        made = self._consumer._construction
        assert made is not None
        buffer = made.args[0] if made.args else made.kwargs["buffer"]
        buffer, name = getattr(buffer, "name", buffer), made.kwargs.get("name")
        own = inspect.signature(made.constructor).parameters
        connection = {key: value for key, value in made.kwargs.items() if key not in own}
        if name is not None and made.kwargs.get("reader") is None:
            # Looking from outside leaves a running experiment alone, where joining fences it.
            with contextlib.suppress(NotAuthorized, UnknownBuffer), Admin(**connection) as admin:
                known = admin.stats(buffer).consumer_stats
                refuse_shared(buffer, name, **connection)
                return next((one.id for one in known if one.name == name and one.next_batch > 1), None)
        place = self._consumer.state_dict()
        return str(place["consumer"]) if place["next"] > 1 else None

    def begin(self, consumer_id: str) -> None:
        self._unsaved.parent.mkdir(parents=True, exist_ok=True)
        # Whole or not at all, since an earlier start may have left the only claim to its batches here.
        draft = self._unsaved.with_suffix(".new")
        draft.write_text(consumer_id)
        draft.replace(self._unsaved)

    def settle(self) -> None:
        """From here on, only a checkpoint continues the run."""
        self._unsaved.unlink(missing_ok=True)
