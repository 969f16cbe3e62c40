"""What is sent for a row, what is kept of the reply, and which mistakes stop a job."""

import json
import subprocess
import sys

import pytest

from tests.support.chat import TOOLS, saying
from tests.support.engines.scripted import scripted_gateway
from tests.support.gateway import free_port
from tests.support.http import CHAT, COMPLETIONS, user
from tests.support.parts import SMOL
from tests.support.references.forward_pass import tokenizer
from tokenport.batch.input import endpoints
from tokenport.batch.input.request_builder import RowRequest
from tokenport.batch.output.results import output_of

PROMPTS = [{"prompt": "one"}, {"prompt": "two"}]
WHERE = {"replica": "scripted", "weight_version": "0"}


def spell(*ids):
    return tokenizer(SMOL).decode(ids)


def sent(scripted):
    return [spell(*job.prompt) for job in scripted.engine.jobs]


def test_a_line_holds_the_row_and_its_result_and_nothing_else(job, scripted):
    first, _ = job.write(PROMPTS).results("--set", "max_tokens=2", "--set", "stop=no")
    usage = {"prompt_tokens": 1, "completion_tokens": 2, "total_tokens": 3}
    output = {"text": spell(1000, 1001), "finish_reason": "length", **WHERE, "usage": usage}
    assert first == {"index": 0, "input": {"prompt": "one"}, "output": output}
    assert [each.priority > 0 for each in scripted.engine.jobs] == [True, True]


def test_every_choice_is_kept_with_its_ids_and_logprobs(job):
    fields = ("n=3", "max_tokens=2", "logprobs=0", "return_token_ids=true")
    line, _ = job.write(PROMPTS).results(*(f"--set={field}" for field in fields))
    kept = [(c["token_ids"], c["logprobs"]["token_logprobs"]) for c in line["output"]["choices"]]
    assert kept == [([1000, 1001], [-0.5, -0.5])] * 3


def test_a_field_of_a_choice_that_the_command_does_not_know_is_kept():
    reply = {"id": "cmpl-1", "created": 5, "choices": [{"index": 0, "text": "a", "score": -1.5}]}
    assert output_of(RowRequest(endpoints.COMPLETIONS, {}), reply) == {"text": "a", "score": -1.5}


def test_a_chat_takes_text_or_messages(job, scripted):
    rows = [{"messages": given} for given in ("one", user("two"), json.dumps(user("three")))]
    lines = job.write(rows).results("--set", "max_tokens=1", "--concurrency", 1)
    assert [line["output"]["text"] for line in lines] == [spell(1000)] * 3
    template = tokenizer(SMOL).apply_chat_template
    assert sent(scripted) == [
        template(user(text), add_generation_prompt=True, tokenize=False)
        for text in ("one", "two", "three")
    ]


def test_reasoning_and_tool_calls_are_kept_without_their_random_ids(job_at):
    model = {"chat_template": "chatml-tools", "reasoning_parser": "qwen3"}
    with scripted_gateway([{"options": {"context_length": 2048}}], model) as gateway:
        call = '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'
        gateway.engine.script = saying(f"<think>Hm.</think>On it.\n{call}")
        job = job_at(gateway.url).write(["When?"])
        (line,) = job.results("--task", "chat", "--set", f"tools={json.dumps(TOOLS)}")
    output, function = line["output"], {"name": "time", "arguments": "{}"}
    assert (output["text"], output["reasoning_content"]) == ("On it.", "Hm.")
    assert output["tool_calls"] == [{"function": function, "type": "function"}]


def test_a_continuation_or_a_list_of_them_is_scored(job):
    job.write([{"prompt": "a b", "End": end} for end in (" c d", [" c", " c d e"], [" c"], "")])
    one, two, listed, empty = job.results("--task=score", "--continuation-column=end", status=3)
    assert (one["output"]["sum_logprob"], one["output"]["mask"]) == (-1.0, [0, 0, 1, 1])
    assert [each["sum_logprob"] for each in two["output"]["choices"]] == [-0.5, -1.5]
    assert len(listed["output"]["choices"]) == 1
    assert empty["error"]["message"] == "The row's continuation is empty."


def test_openai_lines_are_whole_requests_under_the_commands_settings(job, scripted):
    bodies = [
        (CHAT, {"model": "gpt-4o", "messages": user("a"), "max_tokens": 1, "temperature": 2}),
        (COMPLETIONS, {"prompt": ["a", "b"], "max_tokens": 2}),
        (COMPLETIONS, {"prompt": "a", "max_token": 2}),
        (COMPLETIONS, {"prompt": "a", "stream": True}),
        ("/admin/reload", {}),
    ]
    rows = [{"custom_id": "x", "method": "POST", "url": url, "body": body} for url, body in bodies]
    lines = job.write(rows).results("--set", "temperature=0.5", status=3)
    assert [line["input"] for line in lines] == rows
    assert lines[0]["output"]["text"] == spell(1000)
    assert [each["text"] for each in lines[1]["output"]["choices"]] == [spell(1000, 1001)] * 2
    codes = [line["error"]["code"] for line in lines[2:]]
    assert codes == ["unknown_parameter", "invalid_row", "invalid_row"]
    assert {each.sampling.temperature for each in scripted.engine.jobs} == {0.5}


def test_bad_rows_are_recorded_counted_and_passed_over(job):
    bad = ["{oops", '{"prompt": NaN}', '{"prompt": 7}', '{"other": "a"}', '{"prompt": "\\ud800"}']
    bad += ['{"prompt": "a", "prompt": "b"}', '{"prompt": "a"} {"prompt": "b"}', "[" * 100_000]
    job.write("\n".join([json.dumps("word " * 300), *bad, '{"prompt": "good"}']))
    result, (*failed, good) = job.run(status=3), job.lines()
    codes = [line["error"]["code"] for line in failed]
    assert codes == ["context_length_exceeded"] + ["invalid_row"] * 8
    assert (failed[1]["input"], good["index"], "error" in good) == ("{oops", 9, False)
    assert "1 succeeded, 9 failed\n  8 invalid_row, first at index 1" in result.stdout


def test_a_row_too_short_for_start_is_only_its_own_error(job):
    short, long = job.write(["a", "a b c d"]).results("--task=score", "--set=start=3", status=3)
    assert (short["error"]["param"], long["output"]["mask"]) == ("start", [0, 0, 0, 1])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--set", "max_token=3"), "The nearest is 'max_tokens'"),
        (("--set", "temperature=-1"), "temperature: should be greater"),
        (("--set", "max_tokens=9999"), "max_tokens is 9999"),
        (("--set", "logprobs=500"), "max_top_logprobs"),
        (("--set", "weight_version=v9"), "weight_version 'v9'"),
        (("--set", "stream=true"), "cannot set stream"),
        (("--set", "stop=['a']"), "not valid JSON"),
        (("--set", "seed"), "KEY=VALUE"),
        (("--model", "other"), "Use one of: org/smol"),
        (("--task", "embed"), "Choose another --task"),
        (("--column", "question"), "no row of it can be used"),
        (("--task", "score", "--continuation-column", "end"), "no row of it can be used"),
        (("--continuation-column", "end"), "needs --task score"),
        (("--url", "localhost:1"), "--url should be like"),
        (("--config", "a.yaml"), "give either"),
    ],
)
def test_a_mistake_for_every_row_stops_at_once_and_blocks_nothing(job, flags, words):
    # The first row's error is written before the mistake shows.
    job.write([{"prompt": ""}, *PROMPTS * 50])
    assert words in job.stopped(*flags)
    assert len(job.results(status=3)) == 101


def test_a_mistake_that_all_rows_share_stops_the_job_but_a_bad_beginning_does_not(job):
    other_shape = [{"messages": [{"from": "human", "value": "a"}]}] * 250
    assert "fail in one way: messages[0].from" in job.write(other_shape).stopped()
    job.write([*other_shape, {"messages": user("a")}])
    assert "1 succeeded, 250 failed" in job.run("--set=max_tokens=1", status=3).stdout


def test_a_missing_gateway_input_or_output_folder_is_one_line(job):
    job.write(PROMPTS)
    assert "no gateway answers" in job.stopped("--url", f"http://127.0.0.1:{free_port()}")
    assert "is not a Tokenport gateway" in job.stopped("--url", f"{job.url}/elsewhere")
    job.folder /= "missing"
    assert "out.jsonl: No such file" in job.stopped()
    job.input.unlink()
    assert "in.jsonl: No such file" in job.stopped()


def test_a_key_is_needed_and_then_used(job_at, monkeypatch):
    with scripted_gateway(api_keys=[{"name": "a", "key": "secret"}]) as gateway:
        job = job_at(gateway.url).write(PROMPTS)
        assert "--api-key" in job.stopped("--api-key", "wrong")
        monkeypatch.setenv("TOKENPORT_API_KEY", "secret")
        assert len(job.results()) == 2
    assert "secret" not in (job.folder / "out.jsonl.resume").read_text()


def test_the_other_commands_do_not_import_the_batch_package():
    script = "import sys, tokenport.cli.commands; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    ours = {name for name in modules if name.startswith(("tokenport.batch.", "pyarrow"))}
    assert ours == {"tokenport.batch.settings"}


def test_a_rows_own_fields_are_noted_as_unused_and_set_beats_a_lines_other_name(job, scripted):
    line = {"url": "/v1/completions", "body": {"prompt": "a", "max_tokens": 9}}
    job.write([{"prompt": "a", "num_beams": 2}, line])
    assert "'num_beams' is only copied" in job.run("--set", "max_new_tokens=3").output
    assert [each.max_tokens for each in scripted.engine.jobs] == [3, 3]


def test_each_beam_keeps_its_score(job):
    flags = ["--set", "num_beams=2", "--set", "n=2", "--set", "max_tokens=1"]
    (line,) = job.write([{"prompt": "a"}]).results(*flags)
    assert [choice["score"] for choice in line["output"]["choices"]] == [-0.5, -1.0]
