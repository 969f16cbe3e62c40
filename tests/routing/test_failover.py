"""The rules of failover, on scripted engines."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from tests.support.engines.scripted import FOREVER, TOKEN, entry, playing, scripted_gateway
from tests.support.http import CHAT, COMPLETIONS, events, joined, user, wait_until
from tokenport_adapters.errors import EngineError, EngineUnavailable, JobNotStarted, JobRefused
from tokenport_adapters.protocol import Status, Step
from tokenport_adapters.remote.http import StatusError

FIELDS = {"prompt": "a", "max_tokens": 6, "return_token_ids": True}
WHOLE = list(range(1000, 1006))
DIED = EngineUnavailable("it died")


def pool(*replicas, **settings):
    """Named a, b, c and so on. While idle, the first request goes to a."""
    named = [{"name": name, **each} for name, each in zip("abcdef", replicas, strict=False)]
    return scripted_gateway(named, **settings)


def dies(engine, after=0):
    async def script(job):
        for at in range(after):
            yield Step((1000 + len(job.output) + at,))
        engine.status = Status("down", "it died")
        raise DIED

    engine.script = script


def going(engine, state):
    """An item for `playing` that changes an engine's state."""
    return lambda: setattr(engine, "status", Status(state)) or True


def last_event(gateway, **fields):
    with gateway.open_stream(COMPLETIONS, **FIELDS | fields) as response:
        return list(events(response))[-1]


@pytest.mark.parametrize("before", [[], [TOKEN]], ids=["at once", "mid-stream"])
@pytest.mark.parametrize(
    "ending",
    [[DIED], [JobNotStarted("refused")], [EngineError("NaN")], [], [FOREVER]],
    ids=["dies", "unreachable", "errs", "ends early", "hangs"],
)
def test_a_stream_goes_on_where_it_was_on_another_replica(before, ending):
    limits = {"first_token_timeout": 0.2, "next_token_timeout": 0.2}
    with pool({}, {}, limits=limits) as gateway:
        gateway.engines["a"].script = playing(*before, *ending)
        choice = joined(gateway.stream(COMPLETIONS, **FIELDS))
        assert (choice["token_ids"], choice["replica"]) == (WHOLE, "b")
        (first,), (second,) = (engine.jobs for engine in gateway.engines.values())
        assert second == replace(first, output=(1000,) * len(before))
        assert gateway.metric("failovers_total", replica="a") == 1
        gateway.wait_until_idle()


def test_a_character_and_a_stop_string_can_span_the_move():
    with pool({}, {}) as gateway:
        ids = gateway.post("/tokenize", prompt="a 🦀 b STOP c")["tokens"]
        for cut in range(1, len(ids) - 1):
            for engine in gateway.engines.values():

                async def script(job, cut=cut):
                    for token in ids[len(job.output) :] if job.output else ids[:cut]:
                        yield Step((token,))
                    raise DIED

                engine.script = script
            choice = joined(gateway.stream(COMPLETIONS, prompt="x", max_tokens=99, stop="b STOP"))
            assert (choice["text"], choice["finish_reason"]) == ("a 🦀 ", "stop")


def test_all_choices_of_a_request_move_to_one_replica_and_usage_counts_each_token_once():
    with pool({}, {}, {}) as gateway:
        dies(gateway.engines["a"], after=2)
        reply = gateway.post(COMPLETIONS, **FIELDS, n=5)
        assert [choice["token_ids"] for choice in reply["choices"]] == [WHOLE] * 5
        assert len({choice["replica"] for choice in reply["choices"]}) == 1
        assert reply["usage"]["completion_tokens"] == gateway.metric("generated_tokens_total") == 30
        assert reply["usage"]["prompt_tokens"] == gateway.metric("prompt_tokens_total") == 1
        gateway.wait_until_idle()


def test_a_prompt_is_scored_by_one_replica_alone_and_only_once():
    half = Step(scores=(replace(entry(5, 0), value=-9.0),))
    with pool({}, {}) as gateway:
        gateway.engines["a"].script = playing(half, DIED)
        (result,) = gateway.score(prompt=[5, 6, 7])
        assert (result["logprobs"], result["replica"]) == ([None, -0.5, -0.5], "b")
    with pool({}, {}) as gateway:
        gateway.engines["a"].script = playing(half, half, Step((1000,), (entry(1000, 0),)), DIED)
        choice = gateway.complete([5, 6, 7], echo=True, logprobs=0, max_tokens=2)
        assert choice["logprobs"]["token_logprobs"] == [None, -9, -9, -0.5, -0.5]


@pytest.mark.parametrize(
    ("other", "fields"),
    [
        ({}, {"model": "org/smol@gpu"}),
        ({"options": {"lacks": ["min_p"]}}, {"min_p": 0.1}),
        ({"options": {"lacks": ["min_p"]}, "approximate": ["min_p"]}, {"min_p": 0.1}),
        ({"options": {"lacks": ["resume"]}}, {}),
        ({"options": {"lacks": ["resume+penalty"]}}, {"presence_penalty": 1}),
    ],
    ids=["outside the tag", "lacks a field", "approximates", "cannot resume", "penalty"],
)
def test_a_stream_never_moves_to_a_replica_that_would_change_its_meaning(other, fields):
    with pool({"tags": ["gpu"]}, other) as gateway:
        dies(gateway.engines["a"], after=2)
        assert "'a' failed" in last_event(gateway, **fields)["error"]["message"]
        assert not gateway.engines["b"].jobs


def test_a_stream_never_moves_to_other_weights():
    with pool({}, {}, {}) as gateway:
        _, newer, same = gateway.engines.values()
        newer.info = replace(newer.info, weight_version="1")
        dies(gateway.engines["a"], after=2)
        choice = joined(gateway.stream(COMPLETIONS, **FIELDS))
        assert (choice["replica"], choice["weight_version"]) == ("c", "0")
        newer.status = Status("down")
        same.script = playing(TOKEN, going(newer, "ready"), DIED)
        assert "error" in last_event(gateway)
        assert not newer.jobs


@pytest.mark.parametrize("sent", [TOKEN, Step(text="hello", count=1)], ids=["ids", "text"])
def test_a_reply_that_cannot_be_resumed_starts_over_unless_it_is_streamed(sent):
    lacking = {"options": {"lacks": ["resume+penalty"]}}
    with pool(lacking, lacking) as gateway:
        gateway.engines["a"].script = playing(sent, DIED)
        reply = gateway.post(COMPLETIONS, **FIELDS, frequency_penalty=1)
        assert (reply["choices"][0]["token_ids"], reply["usage"]["completion_tokens"]) == (WHOLE, 6)
        gateway.engines["b"].script = playing(sent, DIED)
        assert "can go on" in last_event(gateway, frequency_penalty=1)["error"]["message"]


def test_a_job_that_is_refused_is_tried_nowhere_else():
    with pool({}, {}) as gateway:
        gateway.engines["a"].script = playing(JobRefused("no token is allowed"))
        gateway.refused(COMPLETIONS, **FIELDS)
        assert not gateway.engines["b"].jobs


def test_a_stream_survives_the_death_of_one_replica_after_another():
    with pool({}, {}, {}) as gateway:
        dies(gateway.engines["a"], after=1)
        dies(gateway.engines["b"], after=1)
        choice = joined(gateway.stream(COMPLETIONS, **FIELDS))
        assert (choice["token_ids"], choice["replica"]) == (WHOLE, "c")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
def test_only_a_choice_that_moved_lists_its_replicas(path, stream):
    fields = {"messages": user("a"), "max_tokens": 6} if path == CHAT else FIELDS
    with pool({}, {}, {}) as gateway:

        def finishing_choice():
            last = gateway.stream(path, **fields)[-1] if stream else gateway.post(path, **fields)
            return last["choices"][0]

        dies(gateway.engines["a"], after=1)
        dies(gateway.engines["b"], after=1)
        assert finishing_choice()["replicas"] == ["a", "b", "c"]
        assert "replicas" not in finishing_choice()


@pytest.mark.parametrize("most", [0, 2])
def test_moves_are_bounded(most):
    with pool(*[{}] * 5, limits={"max_failovers": most}) as gateway:
        for engine in gateway.engines.values():
            dies(engine, after=1)
        assert "max_failovers" in last_event(gateway)["error"]["message"]
        assert sum(len(engine.jobs) for engine in gateway.engines.values()) == most + 1


def test_replicas_that_fail_a_request_and_stay_up_do_not_get_its_prompt_quarantined():
    with pool({}, {}, {}) as gateway:
        gateway.engines["a"].script = gateway.engines["b"].script = playing(DIED)
        assert gateway.complete(**FIELDS)["replica"] == "c"


@pytest.mark.parametrize(("tokens", "code"), [(0, "prompt_quarantined"), (1, "model_unavailable")])
def test_two_deaths_in_a_row_end_a_sequence_and_quarantine_it_if_it_had_no_token(tokens, code):
    with pool({}, {}, {}) as gateway:
        dies(gateway.engines["a"], after=tokens)
        dies(gateway.engines["b"])
        assert last_event(gateway)["error"]["code"] == code
        assert not gateway.engines["c"].jobs
        assert gateway.send(COMPLETIONS, **FIELDS).status_code == (200 if tokens else 503)


def test_requests_that_a_server_rejects_do_not_open_its_breaker():
    with pool({}) as gateway:
        gateway.engine.script = playing(StatusError(400, ""))
        for _ in range(4):
            gateway.refused(COMPLETIONS, 502, **FIELDS)
        assert gateway.metric("replica_up") == 1


def test_a_stream_leaves_a_replica_that_is_silent_and_fails_its_health_check():
    with pool({}, {}) as gateway:
        engine = gateway.engines["a"]
        engine.script = playing(TOKEN, going(engine, "down"), 60)
        assert joined(gateway.stream(COMPLETIONS, **FIELDS))["token_ids"] == WHOLE


def test_queued_requests_go_elsewhere_when_their_replica_dies():
    with pool({"max_concurrency": 1}, {"max_concurrency": 1}) as gateway:
        first, second = gateway.engines.values()
        second.status = Status("down")
        first.script = playing(lambda: second.jobs, going(first, "down"), DIED)
        with ThreadPoolExecutor() as threads:
            reply = threads.submit(gateway.post, COMPLETIONS, **FIELDS, n=5)
            wait_until(lambda: first.open)
            second.status = Status("ready")
            gateway.complete(**FIELDS)
        assert {choice["replica"] for choice in reply.result()["choices"]} == {"b"}
        gateway.wait_until_idle()


def test_the_breaker_keeps_requests_from_a_failing_replica_and_lets_it_back():
    with pool({}, {}) as gateway:
        failing = gateway.engines["a"]
        failing.script = playing(TOKEN, EngineError("NaN"))
        assert {gateway.complete(**FIELDS)["replica"] for _ in range(20)} == {"b"}
        assert 3 <= len(failing.jobs) <= 4
        assert gateway.replicas("org/smol")["a"]["reason"] == "its last requests failed"
        assert gateway.metric("replica_up", replica="a") == 0
        wait_until(lambda: not gateway.pool.replicas[0].breaker.blocks)
        assert gateway.metric("replica_up", replica="a") == 0
        failing.reset()
        wait_until(lambda: gateway.complete(**FIELDS)["replica"] == "a")
        assert gateway.metric("replica_up") == 2


def test_one_request_cannot_open_a_breaker_and_an_open_one_never_refuses_the_last_replica():
    with pool({}) as gateway:
        gateway.engine.script = playing(EngineError("NaN"))
        gateway.refused(COMPLETIONS, 502, **FIELDS, n=10)
        assert gateway.replicas("org/smol")["a"]["state"] == "ready"
        for _ in range(3):
            gateway.refused(COMPLETIONS, 502, **FIELDS)
        gateway.engine.reset()
        assert gateway.complete(**FIELDS)["token_ids"] == WHOLE


def test_a_healthy_long_stream_does_not_keep_the_breaker_closed():
    async def script(job):
        if job.max_tokens < 200:
            raise EngineError("out of memory")
        for _ in range(job.max_tokens):
            yield await tokens.get()

    def pass_on(count):
        for _ in range(count):
            loop.call_soon_threadsafe(tokens.put_nowait, TOKEN)
            next(stream)

    with pool({}) as gateway:
        gateway.engine.script, tokens, loop = script, asyncio.Queue(), gateway.state._loop
        tokens.put_nowait(TOKEN)
        with gateway.open_stream(COMPLETIONS, **FIELDS | {"max_tokens": 200}) as response:
            stream = events(response)
            pass_on(20)
            for _ in range(3):
                gateway.refused(COMPLETIONS, 502, **FIELDS)
                pass_on(3)
            assert gateway.replicas("org/smol")["a"]["reason"] == "its last requests failed"


@pytest.mark.parametrize("error", [JobNotStarted("unreachable"), DIED], ids=str)
def test_a_prompt_that_no_engine_answered_is_not_charged(error):
    keys = [{"name": "team", "key": "sk-team", "tokens_per_minute": 30}]
    with pool({}, api_keys=keys) as gateway:
        gateway.http.headers["authorization"] = "Bearer sk-team"
        gateway.engine.script = playing(Step(), error)
        for _ in range(3):
            gateway.refused(COMPLETIONS, 503, prompt=[5] * 20)
            gateway.wait_until_idle()
        assert gateway.metric("prompt_tokens_total") == 0


def test_a_prompt_whose_client_left_during_prefill_is_charged():
    with pool({}) as gateway:
        gateway.engine.script = playing(Step(), FOREVER)
        with gateway.abandon(COMPLETIONS, prompt=[5] * 20):
            wait_until(lambda: gateway.metric("sequences_running"))
        gateway.wait_until_idle()
        assert gateway.metric("prompt_tokens_total") == 20
