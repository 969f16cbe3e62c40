"""CSV and Parquet output, as the csv module and pyarrow read them."""

import csv
import json
import sys
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from tests.support.parts import SMOL
from tests.support.references.forward_pass import tokenizer
from tokenport.batch.output import parquet_writer
from tokenport.batch.output.output_file import OutputFile
from tokenport.batch.settings import BatchFormat

each_format = pytest.mark.parametrize("form", ["csv", "parquet"])


def table(job, form, *flags, status=0):
    job.name = f"out.{form}"
    result = job.run("--format", form, *flags, status=status)
    assert "warning" not in result.stderr and result.stdout.startswith(f"{job.output}: ")
    if form == "parquet":
        return pyarrow.parquet.read_table(job.output).to_pylist()
    with job.output.open(encoding="utf-8-sig", newline="") as file:
        # This reads a cell without quotes as a float.
        return list(csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC))


@each_format
def test_each_key_is_a_column_and_numbers_stay_numbers(job, form):
    rows = [{"prompt": ""}, {"prompt": 'é, "b"\r\nc', "index": -7}]
    bad, good = table(job.write(rows), form, "--task=score", status=3)
    scored = len(tokenizer(SMOL).encode(rows[1]["prompt"])) - 1
    assert (good["index"], good["input.index"], good["input.prompt"]) == (1, -7, rows[1]["prompt"])
    assert good["output.sum_logprob"] == -0.5 * scored
    assert good["output.usage.prompt_tokens"] == scored + 1
    logprobs = good["output.logprobs"]
    assert (json.loads(logprobs) if form == "csv" else logprobs) == [None] + [-0.5] * scored
    assert (bad["error.code"], bool(good["error.code"])) == ("invalid_row", False)
    assert list(good)[:3] == ["index", "input.prompt", "input.index"]


@each_format
def test_each_choice_has_its_own_columns(job, form):
    (row,) = table(job.write(["a"]), form, "--set=n=2", "--set=max_tokens=1")
    texts = [row[f"output.choices.{number}.text"] for number in range(2)]
    assert (row["input"], texts) == ("a", [tokenizer(SMOL).decode(1000)] * 2)


def test_text_that_a_spreadsheet_would_run_or_change_gets_an_apostrophe(job):
    formulas = ["=1+1", "+A1", "-2+3", "- item", "@SUM(A1)", " =1", "\n=1", "\tx", "\rx", "＝1"]
    changed = ["007", "1e5", "1/2", "2024-02-29", "SEPT2", "3 pm", "50%", "1" * 16, "'tis"]
    safe = ["-5", "0.25", "42", "a=b", "May I?", "2 figs", "e"]
    texts = formulas + changed + safe
    job.write([{"prompt": "a", "=x": text} for text in texts])
    cells = [row["input.=x"] for row in table(job, "csv", "--set=max_tokens=1")]
    assert cells == [f"'{text}" for text in formulas + changed] + safe
    assert job.output.read_bytes().startswith(b"\xef\xbb\xbf")
    assert [row["input.=x"] for row in table(job, "parquet", "--set=max_tokens=1")] == texts


def test_a_parquet_column_has_one_type_that_loses_no_digit(job, monkeypatch):
    monkeypatch.setattr(parquet_writer, "_GROUP_BYTES", 1)
    columns = {
        "wide": ("1", "2.5", [1.0, 2.5]),
        "late": ("null", "true", [None, True]),
        "id": (str(2**63 - 1), "1", [2**63 - 1, 1]),
        "odd": (str(2**53 + 1), "0.5", [str(2**53 + 1), "0.5"]),
        "long": ("0.1234567890123456789012", "1", ["0.1234567890123456789012", "1"]),
        "mixed": ('"a"', '{"b": [1]}', ["a", '{"b":[1]}']),
        "lists": ("[]", "[1, 0.5]", [[], [1.0, 0.5]]),
    }
    lines = [", ".join(f'"{name}": {each[at]}' for name, each in columns.items()) for at in (0, 1)]
    rows = table(job.write("".join(f'{{"prompt": "a", {line}}}\n' for line in lines)), "parquet")
    for name, (*_, expected) in columns.items():
        assert [row[f"input.{name}"] for row in rows] == expected


@each_format
def test_rows_with_countless_keys_stay_in_one_column(job, form):
    wide = {"prompt": "a", **{f"key{number}": number for number in range(1001)}}
    (row,) = table(job.write([wide]), form)
    assert json.loads(row["input"]) == wide


@each_format
def test_a_table_resumes_from_its_journal(job, scripted, form):
    whole = table(job.write(["a", "b", "c"]), form)
    journal = job.folder / f"out.{form}.journal"
    journal.write_bytes(journal.read_bytes()[:-20])
    job.output.unlink()
    scripted.engine.jobs.clear()
    assert (table(job, form), len(scripted.engine.jobs)) == (whole, 1)
    written, gone = job.output.stat().st_mtime_ns, ("--url", f"{job.url}/elsewhere")
    assert (table(job, form, *gone), job.output.stat().st_mtime_ns) == (whole, written)
    job.output.unlink()
    assert table(job, form, *gone) == whole
    assert "with --set seed" in job.stopped("--format", form, "--set=seed=1")


@each_format
def test_a_table_that_is_edited_or_foreign_is_never_touched(job, form):
    job.name = f"out.{form}"
    job.write(["a"]).output.write_text("precious")
    assert "is not this job's" in job.stopped("--format", form)
    job.output.unlink()
    table(job, form)
    job.output.write_bytes(job.output.read_bytes() + b"my notes")
    assert "is not this job's" in job.stopped("--format", form)


def test_a_table_of_errors_alone_does_not_block_a_corrected_command(job):
    table(job.write(["word " * 300]), "csv", status=3)
    (row,) = table(job, "csv", "--set=truncate_prompt_tokens=9")
    assert row["output.usage.prompt_tokens"] == 9


def test_a_table_in_the_inputs_folder_is_no_input(job):
    job.write(["a"]).input = job.folder
    assert len(table(job, "csv")) == len(table(job, "parquet")) == 1


@pytest.mark.parametrize(
    ("name", "flags", "words", "start"),
    [
        ("out.csv", (), "will hold JSON Lines. Give --format csv", b'{"index"'),
        ("out.PARQUET", (), "will hold JSON Lines. Give --format parquet", b'{"index"'),
        ("out.jsonl", ("--format=parquet",), "will hold Parquet. Give --format jsonl", b"PAR1"),
        ("out.xlsx", ("--format=csv",), "will hold CSV. End its name in .csv", b"\xef\xbb\xbf"),
    ],
)
def test_a_name_that_promises_another_format_is_a_warning(job, name, flags, words, start):
    job.name = name
    assert words in job.write(["a"]).run(*flags).stderr
    assert job.output.read_bytes().startswith(start)


def test_parquet_without_its_library_stops_before_any_work(job, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "pip install '.[parquet]'" in job.write(["a"]).stopped("--format=parquet")


@each_format
def test_the_memory_for_writing_a_table_does_not_grow_with_its_rows(tmp_path, monkeypatch, form):
    monkeypatch.setattr(parquet_writer, "_GROUP_BYTES", 2**16)

    def peak(rows):
        output = OutputFile(tmp_path / f"{rows}.{form}", BatchFormat(form))
        line = {"index": 0, "input": "word " * 200, "output": {"text": "a"}}
        output.journal_path.write_text(f"{json.dumps(line)}\n" * rows)
        tracemalloc.start()
        try:
            output.write_table()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small = peak(200)
    assert peak(3000) < small + 2**19
