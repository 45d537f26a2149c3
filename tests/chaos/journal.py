"""What clients did, written down as they go. Each life of a client appends to a file of its own."""

import json
import time


class Journal:
    def __init__(self, path, life=0, **stamp):
        self.life = life
        self._path = path
        self._stamp = {"life": life, **stamp}

    def add(self, event, **fields):
        """The line is with the kernel when this returns, so it outlives the process."""
        with self._path.open("a") as file:
            file.write(json.dumps({"event": event, "at": time.time(), **self._stamp, **fields}) + "\n")


class Journals:
    """Follows the journals in a folder: all, those of a "buffer", or those of a "buffer.client"."""

    def __init__(self, folder, whose="*"):
        self._folder = folder
        self._pattern = f"{whose}.*.jsonl"
        self._offsets = {}
        self._events = []

    def read(self):
        """All events so far. A line that a kill cut short is not one."""
        for path in sorted(self._folder.glob(self._pattern)):
            offset = self._offsets.get(path, 0)
            if path.stat().st_size > offset:
                with path.open("rb") as file:
                    file.seek(offset)
                    *lines, rest = file.read().split(b"\n")
                    self._offsets[path] = file.tell() - len(rest)
                self._events += map(json.loads, lines)
        return self._events
