"""What becomes of sessions when Valkey loses its latest writes, or freezes."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import redis

from tests.support.agents import SessionClient, sampled
from tests.support.engines.scripted import entry, playing, scripted_gateway
from tests.support.engines.servers import valkey
from tests.support.gateway import free_port
from tests.support.http import COMPLETIONS, Client, wait_until
from tokenport.control.storage import redis_server
from tokenport.sessions import redis_sessions
from tokenport_adapters.protocol import Step


@pytest.fixture
def fleet():
    with ExitStack() as stack:
        process = stack.enter_context(valkey(port := free_port()))
        shared = {"url": f"redis://127.0.0.1:{port}"}
        gateways = [stack.enter_context(scripted_gateway(shared_limits=shared)) for _ in "ab"]
        own = SessionClient(gateways[0], id="a", sampling={"max_tokens": 2})
        store = stack.enter_context(redis.Redis(port=port))
        other = Client(f"{gateways[1].url}/sessions/a")
        yield SimpleNamespace(
            process=process, gateway=gateways[0], own=own, other=other, store=store
        )


def go_on(client, ids):
    return ids + client.complete(ids, return_token_ids=True)["token_ids"]


def lose_all_but_the_first_trace(store):
    store.ltrim(*store.keys("*traces:*"), 0, 0)


def hold_a_call(fleet, thread, ids, may_end):
    (engine,) = fleet.gateway.engines.values()
    before = len(engine.jobs)
    engine.script = playing(lambda: may_end, Step((5,), (entry(5, 0),), finish="length"))
    call = thread.submit(fleet.own.send, COMPLETIONS, prompt=ids)
    wait_until(lambda: len(engine.jobs) > before)
    return call


@pytest.mark.parametrize("has_grown_again", [False, True])
def test_a_gateway_drops_its_copy_of_traces_that_the_store_has_lost(fleet, has_grown_again):
    first = go_on(fleet.own, [7])
    second = go_on(fleet.own, [*first, 8])
    assert len(fleet.own.traces()) == 2
    lose_all_but_the_first_trace(fleet.store)
    if has_grown_again:
        go_on(fleet.other, [9])
    third = go_on(fleet.own, [*second, 8])
    trajectories = fleet.own.trajectories()
    assert fleet.other.http.get("/trajectories").json()["data"] == trajectories
    assert len(trajectories) == 1 + has_grown_again
    assert trajectories[0]["token_ids"] == third
    assert sampled(trajectories[0]) == first[-2:] + third[-2:]


def test_a_call_that_builds_on_a_lost_trace_is_refused(fleet):
    second, may_end = go_on(fleet.own, [*go_on(fleet.own, [7]), 8]), []
    with ThreadPoolExecutor(1) as thread:
        call = hold_a_call(fleet, thread, second, may_end)
        lose_all_but_the_first_trace(fleet.store)
        may_end.append(True)
        assert call.result().json()["error"]["code"] == "store_unavailable"
    assert len(fleet.own.traces()) == 1


def test_a_call_that_failed_on_a_frozen_store_is_not_recorded_when_it_thaws(fleet, monkeypatch):
    first, may_end = go_on(fleet.own, [7]), []
    monkeypatch.setattr(redis_server, "CALL_SECONDS", 1)
    monkeypatch.setattr(redis_sessions, "CALL_SECONDS", 0.5)
    with ThreadPoolExecutor(1) as thread:
        call = hold_a_call(fleet, thread, first, may_end)
        fleet.process.send_signal(signal.SIGSTOP)
        try:
            may_end.append(True)
            assert call.result().status_code == 503
        finally:
            fleet.process.send_signal(signal.SIGCONT)
    assert len(fleet.own.traces()) == 1
