"""What users did before an upgrade, and what they do after it.

A release runs each story's `before`, and what that leaves is frozen. The release then runs `go_on` on a copy,
and its result is frozen too. Today's code must give the same result.

So `before` and `while_down` only ever run under a release, and may use whatever it had. `after` runs under
both. It keeps to the public API, and yields only what the docs promise.
"""

import contextlib
import json
from pathlib import Path

import rollq
from tests.upgrade.stories.samples import plain, wait_until

# The longest that there is, so that none ends while a test runs.
LEASE = 86_400
_TIMES_AND_WORDING = (
    *("seconds_since_write", "written_at", "at", "oldest_seconds", "explorers"),
    *("waiting_for", "full"),
)
# A later release may store new items in another form.
_OF_NEW_ITEMS = "id", "bytes", "bytes_written", "staged_bytes", "store_bytes", "size", "stored"


def _without(keys, value):
    if isinstance(value, dict):
        return {key: _without(keys, one) for key, one in value.items() if key not in keys}
    return [_without(keys, one) for one in value] if isinstance(value, list) else value


class Story:
    """Each has a buffer of its own, with its name and its config."""

    ends_alike = True
    """False if the docs leave a choice to rollq, so that the buffer may end up otherwise."""

    def __init__(self, name, **config):
        self.name = name
        self.config = config

    def before(self):
        raise NotImplementedError

    def while_down(self):
        """What is published after the release's worker has stopped."""

    def at_rest(self, stats):
        """Whether a worker that has started is done with what it does unasked."""
        return stats.publish_backlog == 0

    def after(self):
        """Yields pairs of a label and a value."""
        raise NotImplementedError

    def go_on(self, url, folder):
        with self.connected(url, folder):
            wait_until(lambda: self.at_rest(self.stats()))
            published = type(self).while_down is not Story.while_down
            result = {"opened": self._report(has_new_items=published)}
            result["steps"] = {label: plain(value) for label, value in self.after()}
            if self.ends_alike:
                result["ended"] = self._report(has_new_items=True)
            return result

    def _report(self, *, has_new_items):
        """All that an operator can see."""
        stats = self.stats()
        readers = {one.name: self.stats(reader=one.name) for one in getattr(stats, "readers", [])}
        seen = plain(
            {
                "stats": {"main": stats, **readers},
                "items": self.admin.list_items(self.name, limit=None),
                "set_aside": self.admin.list_set_aside(self.name),
            }
        )
        for reader in seen["stats"].values():
            reader["consumer_stats"].sort(key=lambda one: one["name"] or "")
        seen = _without(_TIMES_AND_WORDING + _OF_NEW_ITEMS * has_new_items, seen)
        return {**seen, "contents": plain(self.admin.query(self.name, limit=None))}

    @contextlib.contextmanager
    def connected(self, url, folder):
        self.url, self.folder = url, Path(folder)
        with contextlib.ExitStack() as self._clients:
            self.admin = self.client(rollq.Admin)
            self.producer = self.explorer("explorer")
            yield

    def client(self, kind, *arguments, **options):
        return self._clients.enter_context(kind(*arguments, url=self.url, timeout=30, **options))

    def explorer(self, name, **options):
        return self.client(rollq.Producer, self.name, name=name, **options)

    def consumer(self, name="trainer", **options):
        return self.client(rollq.Consumer, self.name, name=name, lease=LEASE, **options)

    def file(self, suffix):
        return self.folder / f"{self.name}{suffix}"

    def save(self, consumer, suffix=".json"):
        self.file(suffix).write_text(json.dumps(consumer.state_dict()))

    def restore(self, consumer, suffix=".json"):
        consumer.load_state_dict(json.loads(self.file(suffix).read_text()))
        return consumer

    def stats(self, **options):
        return self.admin.stats(self.name, **options)

    def drain(self, consumer):
        self.admin.end(self.name)
        return list(consumer)

    def time_out(self, what):
        """Run out `hold_timeout` for whatever this count in the stats counts."""
        self.admin.update_buffer(self.name, hold_timeout=0.01)
        wait_until(lambda: not getattr(self.stats(), what))
        self.admin.update_buffer(self.name, hold_timeout=1800)
