"""The request log, trace headers and metrics."""

import logging

import httpx
import pytest

from tests.support.engines.chain import ChainEngine
from tests.support.engines.scripted import END, TOKEN, playing, scripted_config, scripted_gateway
from tests.support.gateway import attached
from tests.support.http import CHAT, COMPLETIONS, LOOPBACK, user, wait_until
from tokenport.config.checks import parse_config
from tokenport.state import GatewayState
from tokenport_adapters.errors import EngineError

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
TRACE = {
    "x-request-id": "job-7",
    "traceparent": f"00-{TRACE_ID}-00f067aa0ba902b7-01",
    "tracestate": "team=a",
}


@pytest.fixture(scope="module")
def served():
    with ChainEngine() as engine, attached(engine.replica("a")) as gateway:
        yield engine, gateway


def test_a_request_leaves_one_line_of_json_without_its_text(served):
    _, gateway = served
    # A line is written just after its reply, so the earlier ones are all there after this.
    gateway.http.get("/health")
    before = len(gateway.requests_logged())
    body = {"messages": user("swordfish"), "max_tokens": 3}
    usage = gateway.http.post(CHAT, json=body, headers=TRACE).json()["usage"]
    gateway.http.get("/health")
    gateway.refused(COMPLETIONS, 404, model="swordfish", prompt="a")
    gateway.refused(COMPLETIONS, prompt="a", swordfish=1)
    gateway.http.get("/nowhere?swordfish")
    wait_until(lambda: len(gateway.requests_logged()) >= before + 4)
    first, *others = gateway.requests_logged()[before:]
    assert 0 < first.pop("first_token_seconds") <= first.pop("seconds")
    assert first.pop("time").endswith("Z")
    assert first == {
        **{"request_id": "job-7", "trace_id": TRACE_ID, "route": CHAT, "status": 200},
        **{"model": "smol", "replica": "a", "failovers": 0},
        **{"prompt_tokens": usage["prompt_tokens"], "generated_tokens": 3},
    }
    errors = ["model_not_found", "unknown_parameter", "route_not_found"]
    assert [line["error"] for line in others] == errors
    assert [line.get("path") for line in others] == [COMPLETIONS, None, "/nowhere"]
    assert "swordfish" not in gateway.log + gateway.http.get("/metrics").text
    assert "beyond loopback" not in gateway.log


def test_trace_headers_reach_the_engine_unless_they_are_malformed(served):
    engine, gateway = served

    def passed_on(headers):
        reply = gateway.http.post(COMPLETIONS, json={"prompt": "a", "n": 2}, headers=headers)
        seen = httpx.get(f"{engine.url}/headers", **LOOPBACK).json()
        assert seen["x-request-id"] == reply.headers["x-request-id"]
        return {name: seen[name] for name in TRACE if name in seen}

    assert passed_on(TRACE) == TRACE
    mended = passed_on({**TRACE, "x-request-id": "a b", "traceparent": "00-zz"})
    assert (list(mended), len(mended["x-request-id"])) == (["x-request-id"], 32)


def test_times_are_observed_once_for_each_sequence_and_a_failed_stream_counts_as_failed():
    with scripted_gateway() as gateway:
        gateway.engine.script = playing(0.2, TOKEN, 0.1, TOKEN, 0.1, TOKEN, END)
        gateway.stream(COMPLETIONS, prompt="a", n=2)
        least = {"time_to_first_token": 0.2, "time_per_output_token": 0.1, "queue_wait": 0}
        for name, seconds in least.items():
            assert gateway.metric(f"{name}_seconds_count", replica="scripted") == 2
            assert gateway.metric(f"{name}_seconds_sum") >= 2 * 0.9 * seconds
        assert gateway.metric("request_duration_seconds_sum", route=COMPLETIONS) >= 0.9 * 0.4
        gateway.engine.script = playing(TOKEN, EngineError("NaN"))
        assert gateway.send(COMPLETIONS, prompt="a", stream=True).status_code == 200
        for status in ("200", "502"):
            assert gateway.metric("requests_total", model="org/smol", status=status) == 1


def test_a_client_cannot_make_a_new_series(scripted):
    def series(number):
        name = f"made-up-{number}"
        for model in (name, f"org/smol@{name}", "org/smol"):
            scripted.send(COMPLETIONS, model=model, prompt="a", user=name)
        for path in (f"/{name}", f"/v1/models/{name}", f"/admin/models/{name}/replicas/x/drain"):
            scripted.http.get(path)
        scripted.http.request("PATCH" if number else "PUT", COMPLETIONS)
        return {(each.name, *each.labels.items()) for each in scripted.samples()}

    assert series(0) == series(1)


@pytest.mark.parametrize(("keys", "warns"), [([], True), ([{"name": "a", "key": "b"}], False)])
async def test_listening_beyond_loopback_without_keys_is_warned_of(caplog, keys, warns):
    state = GatewayState(parse_config(scripted_config(api_keys=keys)), exposed=True)
    with caplog.at_level(logging.WARNING):
        async with state.running():
            pass
    assert ("no api_keys" in caplog.text) == warns
