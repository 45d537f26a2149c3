"""Appending a buffer's settled groups to an archive.

The files alone say how far an archive has come: up to the last group of its last file of episodes. That file
is the last of its stretch to be written, and only then is retention told. Files are named for where their
stretch begins, so what a killed process left of one is replaced.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from xxhash import xxh3_64_hexdigest

from rollq.admin.episodes import Episodes, Opened
from rollq.core.errors import InvalidInput
from rollq.core.limits import MIB
from rollq.data.exporting.export import PAGE_BYTES, arrow_schema
from rollq.data.exporting.rows import COLUMNS, experience_to_row
from rollq.history import tables
from rollq.history.contents import FieldColumns, column_names, contents
from rollq.history.files import Files
from rollq.history.tables import BATCHES, EPISODES

FILE_EPISODES, FILE_BYTES = 50_000, 256 * MIB
_BATCHES_PER_FILE = 256


def _digest(text: str) -> str:
    return xxh3_64_hexdigest(text.encode(errors="surrogatepass"))[:8]


class Follower:
    def __init__(self, buffer: Episodes, files: Files) -> None:
        self._buffer, self._files = buffer, files
        self.episodes = 0
        """How many this process has added."""
        if (marker := files.marker()) is None:
            if any(map(files.paths, ("episodes", "experiences", "batches", "versions"))):
                raise InvalidInput(f"{files.label} has tables that are no archive's; choose an empty place")
            marker = {"buffer": buffer.name, "id": buffer.buffer.id}
            files.mark(**marker, reader=(reader := f"archive-{_digest(files.address)}"))
        elif marker["id"] == buffer.buffer.id:
            reader = marker["reader"]
        else:
            other = "an earlier buffer of that name" if marker["buffer"] == buffer.name else "another buffer"
            raise InvalidInput(f"{files.label} is the archive of {marker['buffer']!r}, {other}")
        self._reader: str = reader
        files.clear_partials()
        self._after = self._archived()
        # An archive that was deleted begins again with what is still stored.
        self._claim(self._after, anew=not files.paths("episodes") and not files.paths("experiences"))
        stored = (files.read(path) for path in files.paths("batches"))
        self._batches = pa.concat_tables([BATCHES.empty_table(), *stored])
        self._versions = tables.VERSIONS.empty_table()

    def _archived(self) -> int:
        paths = self._files.paths("episodes")
        return int(pc.max(self._files.read(paths[-1], ["group"])["group"]).as_py()) if paths else 0

    def _claim(self, until: int, *, anew: bool = False) -> int:
        """Returns the end of the stretch that is to be written."""
        while True:
            agreed = self._buffer.ask(
                "archive",
                buffer_id=self._buffer.buffer.id,
                reader=self._reader,
                after=self._after,
                until=until,
                anew=anew,
            )
            if agreed["after"] == self._after:
                return int(agreed["until"])
            self._after = self._archived()
            if self._after < agreed["after"]:
                raise InvalidInput(
                    f"{self._files.label} has lost its files after position {self._after}. To go on with "
                    f"what is still stored, run: rollq buffers drop-reader {self._buffer.name} {self._reader}"
                )

    def catch_up(self) -> bool:
        """Archive all that has settled. Returns whether the buffer has ended, and nothing is left."""
        while True:
            settled, over = self._next_stretch()
            until = self._claim(settled)
            listed = tables.facts(self._buffer.pages("episodes", after=self._after, until=until))
            # A batch's record goes with its oldest item, so it is saved before retention may have that.
            self._save_batches()
            self._save_versions()
            if until == self._after:
                return over and not self._buffer.ask("episodes", after=until)["columns"]
            if listed.table.num_rows:
                self._save_episodes(listed)
            self._after = until

    def _next_stretch(self) -> tuple[int, bool]:
        until, count, size, over = self._after, 0, 0, False
        for page in self._buffer.pages("episodes", after=self._after, settled=True):
            columns, over = page["columns"], page["over"]
            for group, more in zip(columns.get("group", ()), columns.get("size", ()), strict=True):
                if group != until and (count >= FILE_EPISODES or size >= FILE_BYTES):
                    return until, over
                until, count, size = group, count + 1, size + more
        return until, over

    def _save_versions(self) -> None:
        versions = tables.versions(self._buffer)
        if not (versions.equals(self._versions) and self._files.exists("versions/versions.parquet")):
            self._files.write("versions/versions.parquet", versions)
            self._versions = versions

    def _save_batches(self) -> None:
        """Replace the files in which a batch is new, or has been undone."""
        known = set(_keys(self._batches, "state"))
        for consumer in tables.consumers(self._buffer):
            listed = tables.batch_pages(self._buffer, consumer, positions=False)
            keys = chain.from_iterable(_keys(page, "state") for page in listed)
            if not (changed := {key[1] for key in keys if key[-1] != "read" and key not in known}):
                continue
            pages = tables.batch_pages(self._buffer, consumer, after=min(changed) - 1)
            fresh = pa.concat_tables(pages)
            fresh = fresh.filter(pc.not_equal(fresh["state"], "read"))
            replaced = set(_keys(fresh))
            kept = pa.array([key not in replaced for key in _keys(self._batches)], pa.bool_())
            self._batches = pa.concat_tables([self._batches.filter(kept), fresh]).combine_chunks()
            own = self._batches.filter(pc.equal(self._batches["consumer"], consumer))
            for file in sorted({number // _BATCHES_PER_FILE for number in changed}):
                rows = own.filter(pc.equal(pc.divide(own["number"], _BATCHES_PER_FILE), file))
                name = f"batches/{_digest(consumer)}-{file * _BATCHES_PER_FILE:012}.parquet"
                self._files.write(name, rows.sort_by("number"))

    def _save_episodes(self, listed: tables.Facts) -> None:
        name, facts = f"{self._after + 1:012}.parquet", listed.table
        told = contents(self._buffer.of_experiment)
        values: dict[str, list[Any]] = {column: [] for column in told}
        fields = FieldColumns(listed.fields)

        def opened() -> Iterator[Opened]:
            for episode in self._buffer.open(facts["position"].to_pylist(), None):
                for column, content in told.items():
                    values[column].append(content.value(episode) if episode else None)
                fields.add(episode)
                yield from episode

        schema = arrow_schema(COLUMNS["experience"])
        with (
            self._files.writing(f"experiences/{name}") as file,
            pq.ParquetWriter(file, schema, compression="zstd") as writer,
        ):
            for page in _export_pages(opened()):
                writer.write_table(pa.Table.from_pylist(page, schema))

        columns = dict(zip(facts.column_names, facts.columns, strict=True)) | values
        columns["trained_step"] = tables.trained_steps(facts["position"], self._batches)
        table, names = pa.table(columns, schema=EPISODES), column_names(listed.fields)
        for field, array in fields.arrays().items():
            table = table.append_column(names[field], array)
        self._files.write(f"episodes/{name}", table)
        self.episodes += table.num_rows


def _keys(batches: pa.Table, *more: str) -> Iterator[tuple[Any, ...]]:
    """A consumer that is dropped and made again counts anew, so a number alone names no batch."""
    columns = batches["consumer"], batches["number"], batches["read_at"].cast(pa.int64())
    return zip(*(one.to_pylist() for one in (*columns, *(batches[name] for name in more))), strict=True)


def _export_pages(experiences: Iterator[Opened]) -> Iterator[list[dict[str, Any]]]:
    """Rows of the export format, by whole groups."""
    page: list[dict[str, Any]] = []
    size = 0

    def finished() -> list[dict[str, Any]]:
        page.sort(key=lambda row: (row["group"], row["position"]))
        ends = {row["group"]: row["position"] for row in page}
        return [row | {"group_end": ends[row["group"]]} for row in page]

    for (entry, state, drop_reason, _), experience in experiences:
        if size >= PAGE_BYTES and entry.group != page[-1]["group"]:
            yield finished()
            page, size = [], 0
        place = {"position": entry.position, "group": entry.group}
        page.append(experience_to_row(experience) | place | {"state": "dropped" if drop_reason else state})
        size += entry.size
    if page:
        yield finished()
