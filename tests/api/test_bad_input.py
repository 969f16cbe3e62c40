import pytest

from tests.support.dialects import MESSAGES, RESPONSES
from tests.support.engines.scripted import scripted_gateway
from tests.support.http import CHAT, COMPLETIONS, LOGPROBS, user

POST_ROUTES = [COMPLETIONS, CHAT, LOGPROBS, RESPONSES, MESSAGES, "/tokenize", "/detokenize"]


@pytest.mark.parametrize("path", POST_ROUTES)
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "empty"),
        (b'{"prompt": "a"', "truncated"),
        (b"{'prompt': 'a'}", "not valid JSON"),
        (b"[1]", "JSON object"),
        (b'{"temperature": NaN}', "NaN"),
        (b'{"temperature": -Infinity}', "Infinity"),
        (b'{"prompt": "\\ud800"}', "surrogate"),
        (b'{"prompt": "a \\udc00 and more text"}', "surrogate"),
        (b'{"prompt": "\xff"}', "UTF-8"),
        (b'{"user": %b}' % (b"[" * 64 + b"]" * 64), "max_json_depth"),
        (b"[" * 1_000_000, "max_json_depth"),
        (b'{"seed": %b}' % (b"9" * 100_000), "out of range"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_that_is_not_json_is_refused_with_the_cause(scripted, path, body, cause):
    response = scripted.http.post(path, content=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]
    assert scripted.complete("a")["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"prompt": None}, "prompt", "required"),
        ({"prompt": 5}, "prompt", "string"),
        ({"prompt": []}, "prompt", "at least 1"),
        ({"prompt": [1, "a"]}, "prompt[1]", "integer"),
        ({"prompt": [True]}, "prompt[0]", "integer"),
        ({"prompt": [[1], [-1]]}, "prompt[1][0]", "greater"),
        ({"prompt": [[1], [49152]]}, "prompt[1]", "49151"),
        ({"prompt": [10**30]}, "prompt[0]", "less"),
        ({"prompt": ["a", "b " * 300]}, "prompt[1]", "256"),
        ({"prompt": "a" * 3_000_000}, "prompt", "at least"),
        ({"prompt": ["a"] * 2049}, "prompt", "max_sequences"),
        ({"prompt": ["a", "b"], "n": 1025}, "n", "2050"),
        ({"max_tokens": 256}, "prompt", "together 257"),
        ({"max_tokens": "5"}, "max_tokens", "integer"),
        ({"max_tokens": 2, "max_new_tokens": 3}, "max_new_tokens", "differ"),
        ({"max_tokens": 2, "min_tokens": 3}, "min_tokens", "at most 2"),
        ({"temperature": -0.1}, "temperature", "greater"),
        ({"temperature": 10**400}, "temperature", "number"),
        ({"temperature": 0, "do_sample": True}, "do_sample", "greedy"),
        ({"top_p": 1.5}, "top_p", "less"),
        ({"seed": 2**64}, "seed", "less"),
        ({"n": 0}, "n", "greater"),
        ({"n": 3, "best_of": 2}, "best_of", "at least n"),
        ({"best_of": 2, "stream": True}, "best_of", "streamed"),
        ({"stop": ["x"] * 65}, "stop", "64"),
        ({"stop": [""]}, "stop[0]", "at least 1"),
        ({"stop_token_ids": [49152]}, "stop_token_ids", "49151"),
        ({"logit_bias": {"49152": 1}}, "logit_bias", "49151"),
        ({"logit_bias": {"1": 101}}, "logit_bias.1", "100"),
        ({"logit_bias": {"word": 1}}, "logit_bias", "token ids"),
        ({"prompt": "a b", "max_tokens": 300, "truncate_prompt_tokens": -1}, "prompt", "2 tokens"),
        ({"allowed_token_ids": []}, "allowed_token_ids", "at least 1"),
        ({"logprobs": True}, "logprobs", "integer"),
        ({"logprobs": 21}, "logprobs", "max_top_logprobs"),
        ({"logprobs": 20, "n": 2000, "max_tokens": 200}, None, "max_logprob_entries"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "-1"),
        ({"suffix": "end"}, "suffix", "not available"),
        ({"max_token": 5}, "max_token", "'max_tokens'"),
        ({"stream_options": {"usage": True}}, "stream_options.usage", "'include_usage'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_field_is_named_and_no_engine_is_called(scripted, fields, param, cause):
    error = scripted.refused(COMPLETIONS, **{"prompt": "a", **fields})
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert cause in error["message"]
    assert scripted.engine.jobs == []


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "<|im_end|>", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        (
            {"messages": user([{"type": "file", "file": {}}])},
            "messages[0].content[0].type",
        ),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
    ],
)
def test_what_chat_cannot_honour_is_refused(scripted, fields, param):
    assert scripted.refused(CHAT, **{"messages": user("a"), **fields})["param"] == param


def test_a_number_too_large_for_a_float_names_its_field(scripted):
    response = scripted.http.post(COMPLETIONS, content=b'{"prompt": "a", "temperature": 1e999}')
    assert (response.status_code, response.json()["error"]["param"]) == (400, "temperature")


@pytest.mark.parametrize("chunked", [False, True])
def test_an_oversize_body_gets_a_413_and_the_next_request_works(scripted, chunked):
    parts = [b" " * 2**20] * 33
    response = scripted.http.post(COMPLETIONS, content=iter(parts) if chunked else b"".join(parts))
    assert response.status_code == 413
    assert "max_body_bytes" in response.json()["error"]["message"]
    assert scripted.complete("a")["finish_reason"] == "length"


def test_a_text_past_the_limit_is_not_tokenised(scripted):
    assert "max_text_chars" in scripted.refused("/tokenize", prompt="a" * 4_000_001)["message"]


@pytest.mark.parametrize("lead", [b"", b"\xef\xbb\xbf"])
def test_a_body_without_a_json_content_type_works(scripted, lead):
    headers = {"content-type": "application/x-www-form-urlencoded"}
    response = scripted.http.post(COMPLETIONS, content=lead + b'{"prompt": "a"}', headers=headers)
    assert response.json()["usage"]["completion_tokens"] == 16


def test_null_and_fields_that_cannot_change_the_answer_are_accepted(scripted):
    harmless = {
        "user": "u",
        "store": True,
        "metadata": {"a": "b"},
        "service_tier": "auto",
        "tools": [],
    }
    scripted.chat(user("a"), max_tokens=1)
    scripted.chat(user("a"), max_tokens=1, top_p=None, stream=None, never_heard_of=None, **harmless)
    plain, decorated = scripted.engine.jobs
    assert (plain.prompt, plain.sampling) == (decorated.prompt, decorated.sampling)


def test_unknown_fields_can_be_ignored_but_known_ones_are_still_refused():
    with scripted_gateway(unknown_fields="ignore") as gateway:
        messages = [{"role": "user", "content": "a", "mood": "calm"}]
        assert gateway.chat(messages, max_tokens=1, never_heard_of=1)["finish_reason"] == "length"
        assert (
            gateway.refused(CHAT, messages=messages, tool_choice="required")["param"]
            == "tool_choice"
        )


def test_a_wrong_route_or_method_gets_openais_error_body(scripted):
    missing, wrong = scripted.http.post("/chat/completions"), scripted.http.get(CHAT)
    assert (missing.status_code, wrong.status_code, wrong.headers["allow"]) == (404, 405, "POST")
    assert CHAT in missing.json()["error"]["message"]
    assert set(wrong.json()["error"]) == {"message", "type", "param", "code"}
    assert missing.headers["x-request-id"] != wrong.headers["x-request-id"]


def test_a_callers_request_id_is_kept_only_if_it_is_harmless(scripted):
    def returned(given):
        return scripted.http.get("/health", headers={"x-request-id": given}).headers["x-request-id"]

    assert returned("trace-1") == "trace-1"
    assert "<" not in returned("<script>")
