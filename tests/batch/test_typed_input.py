"""Input that was typed by hand or pasted from a chat, and command lines that leave things out."""

import json
from hashlib import sha256

import pytest

from tests.support.chat import saying
from tests.support.engines.scripted import in_a_thread, scripted_config, scripted_gateway
from tests.support.http import user
from tests.support.parts import SMOL
from tests.support.references.forward_pass import tokenizer
from tokenport.batch.input.readers import json_rows
from tokenport.config.checks import parse_config

FILES = {
    "a.txt": "one\ntwo\n",
    "a.csv": "text\none\ntwo\n",
    "b.csv": "id;prompt\n1;one\n2;two\n",
    "c.csv": "sep=;\nid;prompt\n1;one\n2;two\n",
    "d.csv": "| id | prompt |\n|---|:--|\n| 1 | one |\n| 2  | two   |\n",
    "a.tsv": "prompt\tid\none\t1\ntwo\t2\n",
    "a.jsonl": '{"prompt": "one"}\n"two"\n',
    "b.jsonl": '[\n"one",\n"two"\n]\n',
    "a.json": '["one", {"prompt": "two"}]\n',
    "b.json": '"one"\n"two"\n',
}


def sent(job, scripted, *flags):
    job.run("--concurrency=1", "--set=max_tokens=1", *flags)
    return [tokenizer(SMOL).decode(each.prompt) for each in scripted.engine.jobs]


@pytest.mark.parametrize("form", ["```text\n{}```\n", "\n~~~~\n{}~~~~ ", "{}```"])
@pytest.mark.parametrize("name", FILES)
def test_code_fences_are_no_rows(job, scripted, monkeypatch, name, form):
    monkeypatch.setattr(json_rows, "_PIECE", 2)
    assert sent(job.write(form.format(FILES[name]), name), scripted) == ["one", "two"]


def test_a_fence_in_a_quoted_cell_is_part_of_its_prompt(job, scripted):
    job.write('```csv\nprompt\n"Fix:\n```py\na, b\n```\n"\n"```"\n```\n', "a.csv")
    assert sent(job, scripted) == ["Fix:\n```py\na, b\n```\n", "```"]


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("a.txt", "Here they are:\n```\none\n```\n", 2),
        ("a.txt", "```\none\n```\n\nAnything else?\n", 3),
        ("a.csv", "```csv\nprompt\none\n```\nAnything else?\n", 4),
    ],
)
def test_a_chats_own_words_are_never_run(job, name, text, line):
    assert f"{name}:{line}: this code fence" in job.write(text, name).stopped()


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_a_line_under_a_lone_column_is_one_prompt(job, scripted, name):
    typed = ["Hello, world", "Dear Ann,", 'Say,"hi", twice', 'a,"b', "a;b\tc|d", "1,5"]
    job.write("\n".join(["prompt", *typed, '"One, ""two""\nthree, four"', ""]), name)
    assert sent(job, scripted) == [*typed, 'One, "two"\nthree, four']
    assert "each line is read as one cell" in job.run("--set=max_tokens=1").stderr


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.json", '// Mine\n["a"]', "a.json:1: not valid JSON: JSON has no comments"),
        ("a.json", '["a",\n]', "a.json:2: not valid JSON: remove the comma before ']'"),
        ("a.jsonl", '{"prompt": "a", }', "remove the comma before '}'"),
        ("a.jsonl", '{"method": "GET", "url": "/embeddings", "body": {}}', "method is 'GET'"),
    ],
)
def test_a_slip_of_the_hand_is_named(job, name, text, words):
    assert words in job.write(text, name).stopped()


def test_quoted_cells_under_a_lone_column_are_not_joined(job):
    bad, _ = job.write('prompt\n"a","b"\nc\n', "a.csv").results(status=3)
    assert "2 cells" in bad["error"]["message"]


def test_a_job_of_the_first_release_keeps_the_rows_that_it_counted(job):
    job.write("```csv\nprompt\nHello, world\nb\n```\n", "a.csv")
    digest = sha256(sha256(job.input.read_bytes()).digest()).hexdigest()
    state = {"format": "tokenport-batch", "version": 1, "input_sha256": digest, "rows": 3}
    state |= {"model": "org/smol", "model_config": None, "task": None, "column": None}
    state |= {"continuation_column": None, "fields": {}}
    (job.folder / "out.jsonl.resume").write_text(json.dumps(state))
    error = {"code": "invalid_row", "message": "The row has 2 cells.", "param": None}
    first = {"index": 0, "input": ["Hello", " world"], "error": error}
    job.output.write_text(json.dumps(first) + "\n")
    inputs = [line["input"] for line in job.results(status=3)]
    assert inputs == [first["input"], {"prompt": "b"}, {"prompt": "```"}]
    job.output.unlink()
    assert [line["input"]["prompt"] for line in job.results()] == ["Hello, world", "b"]


def test_a_batch_lines_url_may_be_spelt_in_any_usual_way(job):
    urls = [
        "/chat/completions",
        "chat/completions",
        "v1/chat/completions/",
        " /V1/chat/completions",
    ]
    urls += [
        f"{job.url}/elsewhere/v1/chat/completions?api-version=1",
        f"{job.url}/chat/completions",
    ]
    body = {"messages": user("a"), "max_tokens": 1}
    job.write([{"method": "post", "url": url, "body": body} for url in [*urls, "/v2/completions"]])
    *good, bad = job.results(status=3)
    assert [line["output"]["text"] for line in good] == [tokenizer(SMOL).decode(1000)] * len(urls)
    assert "'/v1/responses'" in bad["error"]["message"]


def test_lines_for_responses_and_messages_give_the_same_output_each_time(job_at):
    model = {"chat_template": "chatml-tools", "reasoning_parser": "qwen3"}
    schema = {"type": "object"}
    responses = {"input": user("When?"), "tools": [{"type": "function", "name": "time"}]}
    messages = {"messages": user("When?"), "tools": [{"name": "time", "input_schema": schema}]}
    rows = [{"url": "/v1/responses", "body": responses}, {"url": "/messages", "body": messages}]
    flags = ("--set=max_tokens=99", "--set=return_token_ids=true")
    said = '<think>Hm.</think>On it.\n<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'
    with scripted_gateway([{"options": {"context_length": 2048}}], model) as gateway:
        gateway.engine.script, job = saying(said), job_at(gateway.url).write(rows)
        lines = job.results(*flags)
        job.output.unlink()
        assert job.results(*flags) == lines
        assert {(each.max_tokens, each.priority > 0) for each in gateway.engine.jobs} == {
            (99, True)
        }
    response, message = (line["output"] for line in lines)
    for output in (response, message):
        assert (output["text"], output["weight_version"]) == ("On it.", "0")
        assert tokenizer(SMOL).decode(output["token_ids"]).startswith(said)
        assert output["usage"]["output_tokens"] == len(output["token_ids"])
    assert (response["status"], response["output"][-1]["name"]) == ("completed", "time")
    assert message["content"][-1] == {"type": "tool_use", "name": "time", "input": {}}


@pytest.mark.parametrize(
    ("url", "body"),
    [("/v1/responses", {"input": "a"}), ("/v1/messages", {"messages": user("a"), "max_tokens": 1})],
)
def test_those_routes_tell_a_bad_row_from_a_bad_job(job, url, body):
    job.write([{"url": url, "body": body}])
    assert "every row would fail: temperature" in job.stopped("--set=temperature=-1")
    job.write([{"url": url, "body": body | {"temperature": -1}}, {"url": url, "body": body}])
    assert ["error" in line for line in job.results(status=3)] == [True, False]


def test_the_only_model_needs_no_name_even_when_the_gateway_is_gone(job):
    job.model = None
    job.write([{"url": "/v1/completions", "body": {"model": "gpt-4o", "prompt": "a"}}])
    assert "Say with --model" in job.stopped()
    assert "is not a Tokenport gateway" in job.stopped("--url", f"{job.url}/elsewhere")
    summary = job.write(["a"]).run().stdout
    assert job.run("--model=org/smol").stdout == summary
    assert job.run("--url", f"{job.url}/elsewhere").stdout == summary


def test_one_of_several_models_is_never_guessed(job_at):
    config = scripted_config()
    config["models"]["other"] = config["models"]["org/smol"]
    with in_a_thread(parse_config(config)) as gateway:
        job = job_at(gateway.url).write(["a"])
        job.model = None
        assert "'org/smol', 'other'. Choose one with --model" in job.stopped()
