"""Requests that would cost the others much are refused early, and large honest ones are served."""

import json
from base64 import b64encode, encodebytes
from random import Random

import pytest
from pydantic import ValidationError

from tests.support.engines.scripted import scripted_gateway
from tests.support.http import CHAT, COMPLETIONS, LOGPROBS, user, wait_until
from tests.support.routes import API_ROUTES, takes_json
from tokenport.api.openai.requests import CompletionRequest
from tokenport.config.schema import Config
from tokenport.errors import ApiError
from tokenport.media.fetch import fetch

BODIES = {route.path: kind for route in API_ROUTES if (kind := route.endpoint.handler.body_type)}
KEYED = [route.path for route in API_ROUTES if takes_json(route) and route.access != "admin"]
CONTEXT = 131_072
TURN = [*user("a"), {"role": "assistant", "content": "b"}]


@pytest.fixture(scope="module")
def _long():
    replica = {"options": {"context_length": CONTEXT}}
    with scripted_gateway([replica], {"chat_template": "chatml-tools"}) as gateway:
        yield gateway


@pytest.fixture
def long(_long):
    _long.engine.reset()
    return _long


def model_of(gateway):
    return gateway.state.models.deployments["org/smol"].model


def spy(monkeypatch, owner, name):
    """Return a list that gets the first argument of each call of a method."""
    calls, method = [], getattr(owner, name)

    def record(first, *rest, **options):
        calls.append(first)
        return method(first, *rest, **options)

    monkeypatch.setattr(owner, name, record)
    return calls


@pytest.mark.parametrize("path", KEYED)
@pytest.mark.parametrize(
    ("item", "count", "limit"),
    [(b"[]", 300_000, "objects"), (b'""', 300_000, "objects"), (b"1", 4_000_001, "values")],
)
def test_json_values_are_counted_before_they_are_parsed(scripted, path, item, count, limit):
    # It is cut short, which a parser would complain of.
    response = scripted.http.post(path, content=b'{"user": [' + (item + b",") * count)
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "limit_exceeded")
    assert f"max_json_{limit}" in error["message"]


def collections_in(schema):
    if isinstance(schema, dict) and schema.get("type") in ("list", "dict", "set"):
        yield schema
    if isinstance(schema, dict | list | tuple):
        for inner in schema.values() if isinstance(schema, dict) else schema:
            yield from collections_in(inner)


@pytest.mark.parametrize("path", BODIES)
def test_every_list_and_mapping_of_every_body_stops_at_its_first_error(path):
    for schema in collections_in(BODIES[path].__pydantic_core_schema__):
        items = schema.get("items_schema") or schema["values_schema"]
        assert schema.get("fail_fast") or items["type"] == "any", schema


def test_a_wrong_logit_bias_makes_one_error():
    with pytest.raises(ValidationError) as caught:
        CompletionRequest(prompt="a", logit_bias={str(token): "a" for token in range(1000)})
    assert caught.value.error_count() == 1


@pytest.mark.parametrize("at", [0, 65_535, 65_536, 199_999])
@pytest.mark.parametrize(("value", "cause"), [("a", "integer"), (-1, "greater")])
def test_a_wrong_id_in_a_long_list_is_named(scripted, at, value, cause):
    ids = [1] * at + [value] + [1] * (199_999 - at)
    error = scripted.refused(COMPLETIONS, prompt=[[1], ids])
    assert (error["param"], cause in error["message"]) == (f"prompt[1][{at}]", True)


def test_a_batch_of_two_million_ids_reaches_the_engine_unchanged(long):
    batch = [list(range(first, first + 32_768)) for first in range(64)]
    long.post(COMPLETIONS, prompt=batch, max_tokens=1)
    assert sorted(job.prompt for job in long.engine.jobs) == batch


def test_a_bias_for_every_token_and_512_large_tools_are_served(long):
    properties = {f"p{n}": {"type": "string", "description": "A"} for n in range(10)}
    function = {"parameters": {"type": "object", "properties": properties}}
    tools = [{"type": "function", "function": {"name": f"f{n}", **function}} for n in range(512)]
    long.chat(user("a"), tools=tools, logit_bias=dict.fromkeys(range(49_152), 1), max_tokens=1)
    assert len(long.engine.jobs[0].sampling.logit_bias) == 49_152


def test_brackets_and_commas_inside_a_string_are_not_counted(scripted):
    assert scripted.complete("a", user='[],"\\' * 1_000_000)["finish_reason"] == "length"


def test_a_long_text_that_just_fits_is_served(long):
    text = " information" * (CONTEXT - 1)
    assert long.post(COMPLETIONS, prompt=text, max_tokens=1)["usage"]["total_tokens"] == CONTEXT


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        ("/tokenize", lambda text: {"prompt": text}, "max_text_tokens"),
        ("/tokenize", lambda text: {"messages": user(text)}, "max_text_tokens"),
        (COMPLETIONS, lambda text: {"prompt": text}, "context length"),
        (COMPLETIONS, lambda text: {"prompt": text, "truncate_prompt_tokens": 9}, "text_tokens"),
        (CHAT, lambda text: {"messages": user(text)}, "context length"),
        (LOGPROBS, lambda text: {"prompt": [1], "continuations": [text]}, "context length"),
        ("/generate", lambda text: {"text": text}, "context length"),
    ],
)
def test_little_of_a_text_with_too_many_tokens_is_tokenised(long, monkeypatch, path, fields, cause):
    texts = spy(monkeypatch, model_of(long).tokenizer, "encode")
    assert cause in long.refused(path, **fields("🦀" * 600_000))["message"]
    assert sum(len(text.string) for text in texts) < 200_000


def test_the_limits_of_tokens_are_exact():
    with scripted_gateway(limits={"max_text_tokens": 300, "max_request_tokens": 500}) as gateway:
        assert gateway.post("/tokenize", prompt=" a" * 300)["count"] == 300
        for path, fields, limit in [
            ("/tokenize", {"prompt": " a" * 301}, "max_text_tokens"),
            ("/tokenize", {"messages": user(" a" * 301)}, "max_text_tokens"),
            ("/detokenize", {"tokens": [1] * 301}, "max_text_tokens"),
            (COMPLETIONS, {"prompt": [" a" * 167] * 3}, "max_request_tokens"),
            ("/generate", {"input_ids": [[1] * 167] * 3}, "max_request_tokens"),
            (LOGPROBS, {"prompt": [1] * 166, "continuations": [[1]] * 3}, "max_request_tokens"),
        ]:
            assert limit in gateway.refused(path, **fields)["message"]
        assert gateway.complete([" a" * 125] * 4)["finish_reason"] == "length"


@pytest.mark.parametrize(
    "fields",
    [
        lambda text: {"messages": user(text) * 2},
        lambda text: {"messages": user([{"type": "text", "text": text}] * 2)},
        lambda text: {"messages": user(text), "chat_template_kwargs": {"a": [text]}},
    ],
)
def test_too_much_text_never_reaches_the_chat_template(long, monkeypatch, fields):
    rendered = spy(monkeypatch, model_of(long).text.chat, "render")
    assert "max_text_chars" in long.refused(CHAT, **fields("a" * 2_000_001))["message"]
    assert not rendered


def test_a_conversation_that_does_not_fit_is_not_rendered_for_each_turn(scripted, monkeypatch):
    rendered = spy(monkeypatch, model_of(scripted).text.chat, "render")
    assert scripted.refused(LOGPROBS, messages=TURN * 50)["code"] == "context_length_exceeded"
    assert len(rendered) == 1


def test_preprocessing_ends_when_its_cpu_time_is_spent():
    replica, limits = {"options": {"context_length": CONTEXT}}, {"max_preprocess_seconds": 0.05}
    with scripted_gateway([replica], limits=limits) as gateway:
        error = gateway.refused(LOGPROBS, messages=TURN * 400)
    assert (error["code"], "max_preprocess_seconds" in error["message"]) == ("limit_exceeded", True)


def test_preprocessing_ends_when_the_client_leaves(long, monkeypatch):
    chat, left = model_of(long).text.chat, long.metric("requests_total", status="499")
    render, outcomes = chat.render, []

    def render_after_the_client_left(*arguments):
        outcomes.append("began")
        wait_until(lambda: long.metric("requests_total", status="499") > left)
        try:
            return render(*arguments)
        except Exception:
            outcomes.append("stopped")
            raise

    monkeypatch.setattr(chat, "render", render_after_the_client_left)
    with long.abandon(LOGPROBS, messages=TURN * 20):
        wait_until(lambda: outcomes)
    wait_until(lambda: len(outcomes) > 1)
    assert outcomes == ["began", "stopped"]


@pytest.mark.parametrize(
    "fields", [{"bad_words": ["a" * 4096] * 17}, {"force_words": [["a" * 4096] * 9] * 2}]
)
def test_lists_of_words_are_bounded_in_all(scripted, fields):
    error = scripted.refused(COMPLETIONS, prompt="a", num_beams=2, **fields)
    assert (error["param"], "65536 characters" in error["message"]) == (*fields, True)


def test_the_prompts_of_generate_share_what_is_made_of_their_sampling_params(scripted):
    params = {"max_new_tokens": 1, "logit_bias": {"5": 1, "6": 2}, "ebnf": 'root ::= "a"+'}
    scripted.post("/generate", text=["a", "b", "c"], sampling_params=params)
    shared = {(id(job.sampling.logit_bias), id(job.grammar)) for job in scripted.engine.jobs}
    assert (len(scripted.engine.jobs), len(shared)) == (3, 1)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"sampling_params": [{}] * 2049}, "sampling_params"),
        (
            {"sampling_params": [{}] * 400, "extra_options": {"stop_token_ids": [1] * 1000}},
            "extra_options",
        ),
    ],
)
def test_generate_does_not_validate_more_sampling_params_than_it_could_use(scripted, fields, param):
    error = scripted.refused("/generate", text="a", **fields)
    assert (error["code"], error["param"]) == ("limit_exceeded", param)


@pytest.mark.parametrize("size", [0, 1, 196_607, 196_608, 196_609, 600_000])
async def test_a_large_data_url_is_decoded_as_a_whole_one_would_be(size):
    data, config = Random(size).randbytes(size), Config(models={"a": {"source": "a/b"}})
    for text in (b64encode(data), encodebytes(data)):
        assert await fetch(f"data:;base64,{text.decode()}", "url", config) == data
    with pytest.raises(ApiError, match="base64"):
        await fetch(f"data:;base64,{b64encode(data).decode()}QQ==QUJD", "url", config)


@pytest.mark.parametrize("field", ["regex", "grammar", "json"])
def test_a_huge_constraint_is_refused_before_it_is_read(scripted, field):
    error = scripted.refused(COMPLETIONS, prompt="a", structured_outputs={field: "(" * 200_001})
    assert "max_grammar_chars" in json.dumps(error)
