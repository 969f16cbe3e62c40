"""Reading batch input in the encodings and layouts that people save."""

import csv
import datetime
import io
import json
import sys
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.parts import SMOL, require
from tests.support.references.forward_pass import tokenizer
from tokenport.batch.input.files import InputFiles
from tokenport.batch.input.readers import json_rows
from tokenport.batch.input.readers.table import read_table
from tokenport.batch.input.rows import encode
from tokenport.batch.settings import BatchError

ROWS = [
    {"id": "007", "prompt": "Café, crème; thé", "note": "NA"},
    {"id": "1e5", "prompt": 'two\n\n"lines"', "note": ""},
]
CSV = 'id,prompt,note\n007,"Café, crème; thé",NA\n1e5,"two\n\n""lines""",\n'
SEMICOLONS = 'id;prompt;note\n007;"Café, crème; thé";NA\n1e5;"two\n\n""lines""";\n'
TSV = 'id\tprompt\tnote\n007\tCafé, crème; thé\tNA\n1e5\t"two\n\n""lines"""\t\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
JSON = json.dumps(ROWS, indent=2, ensure_ascii=False)
CLEAN = {"a.csv": CSV, "a.tsv": TSV, "a.jsonl": JSONL, "a.json": JSON}
SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "padded": lambda text: f"\n{text}\n \n".encode(),
}
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def check_read_as(job, scripted, rows, prompts, *flags):
    assert [line["input"] for line in job.results("--concurrency", 1, *flags)] == rows
    assert [each.prompt for each in scripted.engine.jobs] == [
        tokenizer(SMOL).encode(prompt) for prompt in prompts
    ]


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("name", CLEAN)
def test_encodings_and_line_ends_change_nothing(job, scripted, name, how):
    job.write(SAVED[how](CLEAN[name]), name)
    check_read_as(job, scripted, ROWS, [row["prompt"] for row in ROWS])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", SEMICOLONS),
        ("a.csv", f"sep=;\n{SEMICOLONS}"),
        ("a.csv", f"Prompts of May,,\nExported,2024\n,,\n{CSV},,\n"),
        ("A.CSV", f"My export\n\n{SEMICOLONS}"),
        ("a.csv", TSV),
        ("a.txt", TSV),
        ("a.csv", CSV.replace("id,prompt,note", "id ,prompt ,note,,")),
        ("a.csv", 'id, prompt, note\n007, "Café, crème; thé", NA\n1e5, "two\n\n""lines""",\n'),
        ("a.json", JSONL),
        ("a.jsonl", JSON),
        ("a.jsonl", "\ufeff" + JSONL.replace("\n", "\n\ufeff")),
    ],
)
def test_layouts_change_nothing(job, scripted, name, text):
    check_read_as(job.write(text, name), scripted, ROWS, [row["prompt"] for row in ROWS])


@pytest.mark.parametrize(
    ("name", "text", "flags", "rows"),
    [
        ("a.csv", "Title\nPROMPT\n007\nNA\n", (), [{"PROMPT": "007"}, {"PROMPT": "NA"}]),
        ("a.csv", "Q;text\n007;a\n", ("--column", "q"), [{"Q": "007", "text": "a"}]),
        ("a.csv", ",Text\n0,007\n", (), [{"(column 1)": "0", "Text": "007"}]),
        (
            "a.jsonl",
            '{"Prompt": "007"}\n{"prompt": "NA"}',
            (),
            [{"Prompt": "007"}, {"prompt": "NA"}],
        ),
        ("a.txt", "007\r\n\r\nNA", (), ["007", "NA"]),
        ("a.json", '["007", "NA"]', (), ["007", "NA"]),
    ],
)
def test_the_text_is_found_in_any_letter_case_and_stays_text(
    job, scripted, name, text, flags, rows
):
    check_read_as(job.write(text, name), scripted, rows, ["007", "NA"][: len(rows)], *flags)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", CSV.encode("cp1252"), "a.csv:2: byte 0xE9 is not valid UTF-8"),
        ("a.jsonl", JSONL.encode("cp1252"), "Windows-1252. Save it as UTF-8"),
        ("a.txt", "one\ntwo".encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        ("a.txt", "one\ntwo".encode("utf-16")[:-1], "not valid UTF-16"),
        ("a.csv", 'prompt\none\n"two\nthree\n', "a.csv:3: the quotes"),
        ("a.csv", "id;question\n1;a\n", "Line 1 has: 'id', 'question'. Name one with --column"),
        ("a.csv", "question\nHello, there\n", "Line 1 has: 'question'. Line 2"),
        ("a.csv", "id,question,kind\n1,a,text\n2,b,code\n", "could be line 1 or line 2"),
        ("a.csv", "Prompt\nid,prompt\n1,a\n", "could be line 1 or line 2"),
        ("a.csv", "prompt,text\na,b\n", "'prompt', 'text'. Choose one with --column"),
        ("a.csv", "prompt,prompt\na,b\n", "'prompt' more than once"),
        ("a.csv", "id,prompt\n", "has no rows"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": "b"', "a.json:2: not valid JSON"),
        ("a.json", '{"data": [{"prompt": "a"}]}', "It has: 'data'"),
        ("a.parquet", "not parquet", "not readable as Parquet"),
        ("a.xlsx", "PK", "must end in one of"),
    ],
)
def test_a_file_that_cannot_be_read_for_certain_names_the_cause(job, name, content, words):
    assert words in job.write(content, name).stopped()


def test_a_row_of_a_table_with_shifted_cells_is_an_error(job):
    job.write("id,prompt\n1,a, b\n2\n3,\nid,prompt\n4,good\n", "a.csv")
    *bad, good = job.results(status=3)
    messages = [line["error"]["message"] for line in bad]
    for message, words in zip(messages, ["3 cells", "1 cells", "empty", "header"], strict=True):
        assert words in message
    assert (good["index"], good["input"]["id"], "output" in good) == (4, "4", True)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_numbers_in_json_keep_every_digit(job, name):
    numbers = "[123456789012345678901234567890, 0.1234567890123456789012, 1e999, NaN, -Infinity]"
    job.write(f'{{"prompt": "a", "n": {numbers}}}', name).run()
    line = json.loads(job.output.read_text(), parse_float=Decimal)
    exact = [Decimal("0.1234567890123456789012"), Decimal("1e999")]
    assert line["input"]["n"] == [123456789012345678901234567890, *exact, "NaN", "-Infinity"]


def test_parquet_values_that_json_lacks_are_spelt_out(job):
    require("pyarrow")
    import pyarrow as pa
    import pyarrow.parquet as pq

    moment = pa.timestamp("ns")
    columns = {
        "Prompt": pa.array(["a"]).dictionary_encode(),
        "big": pa.array([2**64 - 1], pa.uint64()),
        "floats": [[float("nan"), float("inf"), 0.5, None]],
        "day": [datetime.date(2024, 2, 29)],
        "nested": pa.array([{"at": [1]}], pa.struct([("at", pa.list_(moment))])),
        "map": pa.array([[("k", 2)]], pa.map_(pa.string(), pa.duration("ns"))),
        "blob": [b"\xff\x00"],
        "price": [Decimal("12345678901234567890.10")],
    }
    pq.write_table(pa.table(columns), job.write("", "a.parquet").input)
    job.run()
    assert json.loads(job.output.read_text(), parse_float=Decimal)["input"] == {
        "Prompt": "a",
        "big": 18446744073709551615,
        "floats": ["NaN", "Infinity", 0.5, None],
        "day": "2024-02-29",
        "nested": {"at": ["1970-01-01 00:00:00.000000001"]},
        "map": [["k", "2"]],
        "blob": "/wA=",
        "price": Decimal("12345678901234567890.10"),
    }


def test_parquet_without_its_library_names_the_install_command(job, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "pip install '.[parquet]'" in job.write("", "a.parquet").stopped()


def test_a_folder_is_read_in_order_without_the_output_or_hidden_files(job, scripted):
    files = {"b/x.csv": "Prompt\nthird", "a.txt": "first\nsecond", "z.json": '["fourth"]'}
    for name, text in {**files, ".hidden.txt": "no", "notes.md": "no"}.items():
        job.write(text, name)
    job.input = job.folder
    assert "notes.md: skipped" in job.run().stderr
    job.output.write_bytes(job.output.read_bytes().splitlines(keepends=True)[0])
    inputs = [line["input"] for line in job.results()]
    assert inputs == ["first", "second", {"Prompt": "third"}, "fourth"]


def test_a_file_that_changes_while_it_is_read_stops_the_job(tmp_path):
    (path := tmp_path / "a.txt").write_text("one\ntwo\n")
    rows = InputFiles(path, tmp_path / "out", None, print).rows()
    assert next(rows).value == "one"
    path.write_text("one\nother\n")
    with pytest.raises(BatchError, match="changed while"):
        next(rows)


leaves = st.none() | st.booleans() | st.integers() | st.text()
values = st.recursive(
    leaves | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)


@seeded
@given(st.lists(values), st.integers(1, 40), st.sampled_from([None, 2]), st.booleans())
def test_a_json_array_reads_the_same_wherever_its_pieces_end(
    tmp_path_factory, rows, piece, indent, escaped
):
    path = tmp_path_factory.getbasetemp() / "pieces.json"
    path.write_bytes(json.dumps(rows, indent=indent, ensure_ascii=escaped).encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_PIECE", piece)
        assert [json.loads(encode(row.value)) for row in json_rows.read_json(path)] == rows


cells = st.text('ab0 ,;\t|"\né\u2028')


@seeded
@given(st.lists(st.tuples(cells, cells.filter(str.strip))), st.sampled_from(",;\t|"))
def test_any_table_that_a_csv_writer_makes_reads_back(tmp_path_factory, rows, delimiter):
    path, text = tmp_path_factory.getbasetemp() / "any.csv", io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("id", "prompt"), *rows])
    path.write_bytes(text.getvalue().encode())
    assert [tuple(row.value.values()) for row in read_table(path, None, print)] == rows
