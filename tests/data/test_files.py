"""Files as people save them, down to the rows that a load is given."""

import bz2
import datetime
import decimal
import gzip
import json
import lzma
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollq import InvalidInput
from rollq.data.sources.opening import Reading, read
from rollq.data.sources.text import Text

ROWS = [
    {"question": "Café; or tea, then?", "answer": "007", "date": "2024-01-02"},
    {"question": 'Say "hi"\ntwice', "answer": "1.50", "date": ""},
    {"question": " 3\u2028", "answer": "NA", "date": "01/02/2024"},
]
JSONL = "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in ROWS)


def table(sep=",", header="question{0}answer{0}date", end=""):
    cells = [
        [f'"{row["question"].replace(chr(34), chr(34) * 2)}"', row["answer"], row["date"]] for row in ROWS
    ]
    return "".join(f"{line}{end}\n" for line in (header.format(sep), *map(sep.join, cells)))


@pytest.fixture
def rows_of(tmp_path):
    def rows(name, content, **how):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [row.values for row in read(tmp_path / name, Reading(**how))]

    return rows


SAVINGS = {
    "plain": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n \n" + text.replace("\n", "\n\n", 1) + "\n\t\n",
    "no last newline": lambda text: text.removesuffix("\n"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip of utf-16": lambda text: gzip.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstandard": lambda text: pa.compress(text.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_every_way_of_saving_gives_the_same_rows(rows_of, saving):
    for name, text in (("a.jsonl", JSONL), ("a.json", json.dumps(ROWS, indent=2)), ("a.csv", table())):
        assert rows_of(name, SAVINGS[saving](text)) == ROWS


LAYOUTS = {
    "array.jsonl": json.dumps(ROWS),
    "lines.json": JSONL,
    "no-suffix": JSONL,
    "unpacked-by-a-browser.jsonl.gz": JSONL,
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "joined.jsonl": JSONL.replace("\n", "\n\ufeff"),
    "commas.jsonl": JSONL.replace("\n", ",\n"),
    "semicolons.csv": table(";"),
    "tabs.csv": table("\t"),
    "TABS.TSV": table("\t"),
    "spaces-after-commas.csv": table(", "),
    "spaces-but-before-a-quote.csv": table(", ").replace(", 007", ',"007"'),
    "spaces-but-in-the-header.csv": table(", ", header='question,"answer", date'),
    "hint.csv": "sep=;\n" + table(";"),
    "title.csv": "Quiz of the week\n" + table(),
    "padded-title.csv": "Quiz;;\nSecond edition, 2024;;\n;;\n" + table(";"),
    "spaces-round-names.csv": table(header=" question {0}answer {0} date"),
    "empty-last-column.csv": table(end=","),
    "joined.csv": table() + "\ufeffquestion,answer,date\n",
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_rows(rows_of, name):
    assert rows_of(name, LAYOUTS[name]) == ROWS


def test_options_settle_what_a_file_does_not_say(rows_of):
    assert rows_of("a.json", json.dumps({"n": 1234, "x": [{}], "data": ROWS, "z": 1}), field="data") == ROWS
    assert rows_of("a.csv", "Quiz,2024-01-02\n" + table(), header_line=2) == ROWS
    assert rows_of("a.txt", table("\t"), delimiter="tab") == ROWS
    assert rows_of("a.txt", "q\nCafé\n".encode("cp1252"), format="csv", encoding="cp1252") == [{"q": "Café"}]
    assert rows_of("a.csv", "2023,2024\n1,2\n", header_line=1) == [{"2023": "1", "2024": "2"}]


def test_odd_but_clear_tables(rows_of):
    assert rows_of("a.csv", ",q\n0,x\n1,y\n") == [{"q": "x"}, {"q": "y"}]
    assert rows_of("a.csv", 'q\n"What is 1, 2?"\nx; y\n') == [{"q": "What is 1, 2?"}, {"q": "x; y"}]
    assert rows_of("a.csv", "q,a\nx;y,1\nz;w,2\n") == [{"q": "x;y", "a": "1"}, {"q": "z;w", "a": "2"}]
    assert rows_of("a.csv", f"q,a\n{'x' * 200_000},1\n") == [{"q": "x" * 200_000, "a": "1"}]


def test_a_space_that_only_the_rows_have_belongs_to_them(rows_of):
    assert rows_of("a.csv", "q,a\nx, yes\ny, no\n") == [{"q": "x", "a": " yes"}, {"q": "y", "a": " no"}]
    assert rows_of("a.csv", "q, a\nx,\ny, no\nz,so\n") == [
        {"q": q, "a": a} for q, a in zip("xyz", ("", "no", "so"), strict=True)
    ]


def test_a_title_and_a_row_of_totals_are_pointed_out(rows_of, caplog):
    assert len(rows_of("a.csv", "Quiz\nq,n\nx,1\nTotal,1\n")) == 2
    assert "line 2 is taken as the header" in caplog.text
    assert "line 4 looks like a row of totals" in caplog.text


def test_json_keeps_its_types_and_its_keys(rows_of):
    text = '{"a": "007", "b": 7, "c": 7.0}\n{"d": null, "e": Infinity, "a": 18446744073709551615}\n'
    assert repr(rows_of("a.jsonl", text)) == repr([json.loads(line) for line in text.splitlines()])


BROKEN = [
    ("a.jsonl", '{"a": 1}\n\n{"a": 2,,}\n', "a.jsonl, line 3: this is not valid JSON"),
    (
        "a.jsonl",
        '{"a": 1}\n{"a": 2\n{"a": 3}\n',
        "line 2: this is not valid JSON: Expecting ',' .* on line 3",
    ),
    ("a.jsonl", '{"a": 1}\n{"a": "cut', "line 2: this is not valid JSON: Unterminated string"),
    ("a.jsonl", '{"a": 1}\n"text"\n', "line 2: a row must be a JSON object"),
    ("a.jsonl", '{"a": 1, "a": 2}\n', "line 1: the key 'a' appears twice"),
    ("a.jsonl", '{"a": 1e999}\n', "line 1: the number '1e999' is too large"),
    ("a.jsonl", '{"a":' * 5000, "line 1: the row nests too deeply"),
    ("a.jsonl", '[{"a": 1}]\n[{"a": 2}]\n', "line 2: more follows the array"),
    (
        "a.jsonl",
        '{"a": 1}\n{"a": "é"}\n'.encode("cp1252"),
        "line 2: the text is not UTF-8.*encoding='cp1252'",
    ),
    ("a.jsonl", b'{"a": 1}\n\0\0\0', "line 2: this is not valid JSON"),
    ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-20], r"line \d: the file is cut short"),
    ("a.json", '[\n{"a": 1},\n', "line 3: the file ends before the array"),
    ("a.json", '{"data": [{"a": 1}]}', "say field='data'"),
    ("a.json", '{"q": {"0": "x"}, "a": {"0": 1}}', "looks like a whole table"),
    (
        "a.csv",
        'q,a\n"x\ny",1\nx,y,z\n',
        "a.csv, line 4: the header on line 1 has 2 cells, and this row has 3",
    ),
    ("a.csv", "q,a\nx,1\ny\n", "line 3: .* this row has 1"),
    ("a.csv", "q\nWhat is 1, and why?\nWhat is 2, and why?\n", "line 2: .* this row has 2"),
    ("a.csv", "prompt\nHello, world\nWell, why not\n", "line 2: this may be .* the single column 'prompt'"),
    ("a.csv", "Question\nred,green\nadd 1,2\n", "line 2: this may be a header below a title"),
    ("a.csv", "Frage\nrot;blau\nja;nein\n", "line 2: .* with an unquoted ';'.* say header_line=2"),
    ("a.csv", "What users wrote\nHello, world\nYes, please\n", "line 2: this may be a header"),
    ("a.csv", "Quiz\n\nprompt\nName a fish\n", "line 1: 'Quiz' may be the header, or a title .* line 3"),
    ("a.csv", "```csv\nq\nx\n```\n", "line 1: '```csv' does not look like a header"),
    ("a.csv", "```csv\nq,a\nx,1\n```\n", "line 4: ``` ends a block of Markdown"),
    ("a.jsonl.zst", SAVINGS["zstandard"](JSONL)[:-9], r"line \d: the file is cut short"),
    ("a.csv", 'q,a\nx,1\n"open,2\nz,3\n', "line 3: a quote is not closed"),
    ("a.csv", "q,a, q\nx,1,2\n", "line 1: two columns are named 'q'"),
    ("a.csv", "q,,a\nx,y,1\n", "line 2: column 2 holds 'y', but has no name"),
    ("a.csv", "a;b,c\n1;2,3\n", "line 1: both ',' and ';' .*with delimiter="),
    ("a.csv", "What is 3 + 4?,7\nAnd 1 + 1?,2\n", "line 1: .* does not look like a header"),
    ("a.csv", b"PK\x03\x04\x14\xa7rest", "Save a workbook as CSV"),
    (
        "a.csv",
        "version https://git-lfs.github.com/spec/v1\nsize 9\n",
        "git-lfs.* does not look like a header",
    ),
    ("a.csv", ("q\n" + "word\n" * 5000 + "é\n").encode("cp1252"), "line 5002: the text is not UTF-8"),
    ("a.parquet", "version 1", "this is not Parquet"),
    ("a.txt", "one prompt\nanother\n", "say format='csv'"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[case[2] for case in BROKEN])
def test_what_is_broken_or_ambiguous_is_named(rows_of, name, content, message):
    with pytest.raises(InvalidInput, match=message):
        rows_of(name, content)


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=60)
@given(
    st.lists(st.dictionaries(st.text(), _VALUES, max_size=3), max_size=3), st.integers(1, 9), st.booleans()
)
def test_json_may_be_cut_into_windows_anywhere(rows_of, rows, window, escaped):
    readline = Text.readline
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Text, "readline", lambda text, _: readline(text, window))
        text = json.dumps({"size": -1.25e-30, "rows": rows}, ensure_ascii=escaped)
        assert rows_of("a.json", text, field="rows") == rows


def test_an_array_on_one_line_is_never_held_whole(tmp_path):
    path = tmp_path / "big.json"
    path.write_text(json.dumps([{"text": "x" * 4000}] * 2000))
    tracemalloc.start()
    try:
        count = sum(1 for _ in read(path, Reading()))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 2000
    assert peak < path.stat().st_size / 8


def test_parquet_dates_and_decimals_become_their_text(tmp_path):
    row = {"answer": "007", "n": 7, "day": [datetime.date(2024, 1, 2)], "price": decimal.Decimal("1.50")}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "data")
    [found] = read(tmp_path / "data", Reading())
    assert found.values == {"answer": "007", "n": 7, "day": ["2024-01-02"], "price": "1.50"}


def test_parquet_maps_and_json_become_objects(tmp_path):
    notes = pa.array([[("a", 1)], None], pa.map_(pa.string(), pa.int64()))
    rules = pa.StructArray.from_arrays([pa.array(['"7"', "[7]"], pa.json_())], ["truth"])
    pq.write_table(pa.table({"notes": notes, "rule": rules}), tmp_path / "a.parquet")
    found = [row.values for row in read(tmp_path / "a.parquet", Reading())]
    assert found == [{"notes": {"a": 1}, "rule": {"truth": "7"}}, {"notes": None, "rule": {"truth": [7]}}]


def test_a_data_frame_gives_back_what_pandas_retyped():
    import pandas as pd

    rows = [
        {"n": 1, "x": 1.0, "y": 2.0, "inner": {"n": 3, "list": [1.0]}, "text": "a"},
        {"n": None, "x": 2.0, "y": 2.5, "inner": None, "text": None},
        {"n": 2, "x": 3.0, "y": None, "inner": {"n": 4, "list": None}, "text": "b"},
    ]
    for frame in (pd.DataFrame(rows), pa.Table.from_pylist(rows).to_pandas()):
        assert repr([row.values for row in read(frame, Reading())]) == repr(rows)
