"""/generate and /abort_request."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.engines.scripted import FOREVER, TOKEN, playing, scripted_gateway
from tests.support.http import ADMIN_KEY, Client, events, wait_until
from tests.support.parts import SMOL
from tests.support.references.forward_pass import assert_close, reference, tokenizer
from tokenport_adapters.protocol import Step

GENERATE, ABORT = "/generate", "/abort_request"
PROMPT = "The capital of France is"
GREEDY = {"temperature": 0, "max_new_tokens": 4}


def test_the_reply_has_sglangs_shape_and_transformers_numbers(local):
    ids = tokenizer(SMOL).encode(PROMPT)
    fields = {"sampling_params": GREEDY, "return_logprob": True, "top_logprobs_num": 2}
    reply = local.post(GENERATE, text=PROMPT, logprob_start_len=1, rid="a", **fields)
    output, meta = reference(SMOL).greedy(ids, 4), reply["meta_info"]
    assert (reply["output_ids"], reply["text"]) == (output, tokenizer(SMOL).decode(output))
    assert (meta["id"], meta["weight_version"]) == ("a", "0")
    assert meta["finish_reason"] == {"type": "length", "length": 4}
    assert (meta["prompt_tokens"], meta["completion_tokens"]) == (len(ids), 4)
    entries = meta["input_token_logprobs"] + meta["output_token_logprobs"]
    values, listed, texts = map(list, zip(*entries, strict=True))
    assert (values[0], listed) == (None, ids[1:] + output)
    assert texts == [tokenizer(SMOL).decode([token]) for token in listed]
    assert_close(values[1:], reference(SMOL).scores(ids + output)[1:])
    first, *tops = meta["input_top_logprobs"] + meta["output_top_logprobs"]
    assert first is None
    for top, row in zip(tops, reference(SMOL).logprobs(ids + output)[1:-1], strict=True):
        assert [token for _, token, _ in top] == np.argsort(-row)[:2].tolist()
        assert_close([value for value, _, _ in top], np.sort(row)[::-1][:2])


def test_each_prompt_has_its_own_values_and_a_stream_adds_up_to_the_same(local):
    ids = tokenizer(SMOL).encode(PROMPT)
    sampled = {"temperature": 0.7, "max_new_tokens": 3, "n": 2, "sampling_seed": 5}
    fields = {
        "input_ids": [ids, ids[:3], ids],
        "sampling_params": [GREEDY | {"stop": "."}, sampled, {"max_new_tokens": 0}],
        "return_logprob": [False, True, True],
        "logprob_start_len": [-1, -1, 0],
        "rid": ["x", "y", "z"],
        "extra_options": {"logprobs_mode": "temperature", "return_text_in_logprobs": False},
    }
    stopped, *pair, scored = whole = local.post(GENERATE, **fields)
    assert [each["meta_info"]["id"] for each in whole] == ["x", "y_0", "y_1", "z"]
    assert stopped["meta_info"]["finish_reason"] == {"type": "stop", "matched": "."}
    assert "output_token_logprobs" not in stopped["meta_info"]
    for each in pair:
        values, _, texts = zip(*each["meta_info"]["output_token_logprobs"], strict=True)
        assert_close(values, reference(SMOL).scores(ids[:3] + each["output_ids"], 0.7)[2:])
        assert (set(texts), each["meta_info"]["input_token_logprobs"]) == ({None}, [])
    values = [entry[0] for entry in scored["meta_info"]["input_token_logprobs"]]
    assert_close(values[1:], reference(SMOL).scores(ids))

    chunks = local.stream(GENERATE, **fields)
    for index, expected in enumerate(whole):
        *early, last = [chunk for chunk in chunks if chunk["index"] == index]
        assert (last["text"], last["output_ids"]) == (expected["text"], expected["output_ids"])
        assert last["meta_info"]["finish_reason"] == expected["meta_info"]["finish_reason"]
        for chunk in early:
            assert chunk["meta_info"]["finish_reason"] is None
            assert chunk["output_ids"] == last["output_ids"][: len(chunk["output_ids"])]


def test_sglangs_names_for_constraints_work(transformers_gateway):
    reply = transformers_gateway.post(GENERATE, text="Year:", sampling_params={"regex": "[0-9]{4}"})
    assert len(reply["text"]) == 4 and reply["text"].isdigit()
    assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": 2}


def test_defaults_and_extra_options_reach_the_engine(scripted):
    scripted.post(GENERATE, text="a")
    extra = {"top_k": 3, "sampling_params": {"min_p": 0.1}, "text": "b", "cache_salt": "s"}
    scripted.post(
        GENERATE,
        text="a",
        sampling_params={"top_k": 9, **GREEDY, "temperature": 1},
        extra_options=extra,
    )
    usual, merged = scripted.engine.jobs
    assert (usual.max_tokens, merged.max_tokens) == (128, 4)
    assert (merged.sampling.top_k, merged.sampling.min_p, merged.cache_salt) == (3, 0.1, "s")
    assert merged.prompt == tokenizer(SMOL).encode("b")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"text": None}, "text"),
        ({"input_ids": [1]}, "text"),
        ({"text": None, "input_ids": [[1], [10**6]]}, "input_ids[1]"),
        ({"text": ["a", "b"], "return_logprob": [True]}, "return_logprob"),
        ({"text": ["a", "b"], "rid": ["r", "r"]}, "rid"),
        ({"sampling_params": {"top_z": 1}}, "sampling_params.top_z"),
        ({"sampling_params": {"n": 5000}}, "sampling_params.n"),
        ({"sampling_params": {"regex": "a", "ebnf": "b"}}, "sampling_params.ebnf"),
        ({"return_logprob": True, "logprob_start_len": 1}, "logprob_start_len"),
        ({"return_logprob": True, "top_logprobs_num": 21}, "top_logprobs_num"),
        ({"top_logprobs_num": 1}, "top_logprobs_num"),
        ({"session_params": {"id": "s", "offset": 3}}, "session_params.offset"),
        ({"text": ["a", "b"], "session_params": [{"id": "s"}]}, "session_params"),
        ({"text": ["a", "b"], "session_params": [None, {"id": ""}]}, "session_params[1].id"),
        ({"session_params": [None] * 5000}, "session_params"),
        ({"extra_options": {"nonsense": 1}}, "nonsense"),
        ({"image_data": "AAAA"}, "image_data"),
    ],
)
def test_a_mistake_is_named(scripted, fields, param):
    assert scripted.refused(GENERATE, **{"text": "a", **fields})["param"] == param
    assert not scripted.engine.jobs


def test_a_session_keeps_to_one_replica_and_moves_only_while_that_is_away():
    with scripted_gateway([{"name": name} for name in "abc"], admin_key=ADMIN_KEY) as gateway:

        def home(session):
            fields = {"session_params": {"id": str(session)}, "sampling_params": GREEDY}
            return gateway.post(GENERATE, text="a", **fields)["meta_info"]["replica"]

        homes = list(map(home, range(30)))
        assert set(homes) == set("abc") and list(map(home, range(30))) == homes
        gateway.admin("models/org/smol/replicas/a/drain").raise_for_status()
        for before, now in zip(homes, map(home, range(30)), strict=True):
            assert now != "a" and before in ("a", now)


def test_each_prompt_goes_to_the_replica_of_its_own_session():
    limits = {"max_queued_sequences": 24}
    with scripted_gateway([{"name": name} for name in "abc"], limits=limits) as gateway:
        sessions = [{"id": str(number)} for number in range(12)]
        alone = [gateway.post(GENERATE, text="a", session_params=each) for each in sessions]
        homes = [reply["meta_info"]["replica"] for reply in alone]
        assert set(homes) == set("abc")
        fields = {"input_ids": [[5] * (1 + at) for at in range(13)], "sampling_params": GREEDY}
        fields["session_params"] = [*sessions, None]
        streamed = {each["index"]: each for each in gateway.stream(GENERATE, **fields)}
        for replies in (gateway.post(GENERATE, **fields), [streamed[at] for at in range(13)]):
            metas = [reply["meta_info"] for reply in replies]
            assert [meta["replica"] for meta in metas[:12]] == homes
            assert [meta["prompt_tokens"] for meta in metas] == list(range(1, 14))
        # The queue's limit is for the whole request, and not for each session's part.
        too_many = fields | {"sampling_params": {"n": 2}}
        assert gateway.refused(GENERATE, **too_many)["code"] == "limit_exceeded"
        gateway.wait_until_idle()


def test_an_abort_gives_what_there_is_whether_it_runs_or_waits_and_only_for_its_own_key():
    keys = [{"name": "one", "key": "1", "max_concurrency": 1}, {"name": "two", "key": "2"}]
    with scripted_gateway([{"max_concurrency": 1}], api_keys=keys) as gateway:
        owner, stranger = Client(gateway.url, key="1"), Client(gateway.url, key="2")
        ids = tokenizer(SMOL).encode("Hello wor")
        gateway.engine.script = playing(Step(tuple(ids)), FOREVER)
        with ThreadPoolExecutor(1) as thread:
            fields = {"text": ["a", "b"], "rid": "job", "sampling_params": {"stop": "world"}}
            reply = thread.submit(owner.post, GENERATE, **fields)
            wait_until(lambda: gateway.metric("generated_tokens_total") == len(ids))
            assert (
                stranger.post(ABORT, rid="job")
                == stranger.post(ABORT, abort_all=True)
                == {"aborted": 0}
            )
            assert owner.post(ABORT, rid="job_1") == {"aborted": 1}
            assert owner.post(ABORT, rid="job") == {"aborted": 1}
            running, waiting = reply.result()
        assert (running["text"], running["output_ids"]) == ("Hello wor", ids)
        assert (waiting["output_ids"], waiting["meta_info"]["replica"]) == ([], None)
        for each in (running, waiting):
            assert each["meta_info"]["finish_reason"] == {"type": "abort"}
        assert owner.post(ABORT, rid="job") == {"aborted": 0}
        gateway.wait_until_idle()


def test_an_aborted_stream_ends_whole_and_a_rid_is_taken_only_while_open(scripted):
    scripted.engine.script = playing(TOKEN, FOREVER)
    for _ in range(2):
        with scripted.open_stream(GENERATE, text="a", rid="r") as response:
            stream = events(response)
            next(stream)
            assert scripted.refused(GENERATE, text="a", rid="r")["param"] == "rid"
            assert scripted.http.post(ABORT, json={"rid": "", "abort_all": True}).json()["aborted"]
            last, done = stream
        assert (last["output_ids"], done) == ([1000], "[DONE]")
        assert last["meta_info"]["finish_reason"] == {"type": "abort"}


def test_an_abort_stops_a_real_engine_and_keeps_true_logprobs(local):
    fields = {"sampling_params": {"max_new_tokens": 900, "ignore_eos": True}, "rid": "real"}
    with local.open_stream(GENERATE, text=PROMPT, return_logprob=True, **fields) as response:
        stream = events(response)
        next(stream)
        local.post(ABORT, rid="real")
        *_, last, _ = stream
    ids, values = last["output_ids"], [e[0] for e in last["meta_info"]["output_token_logprobs"]]
    assert 0 < len(ids) == last["meta_info"]["completion_tokens"] < 900
    assert_close(values, reference(SMOL).scores(tokenizer(SMOL).encode(PROMPT) + ids)[-len(ids) :])
