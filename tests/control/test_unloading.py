"""The admin calls that load and unload a model, on a real Triton."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from aiohttp import web

from tests.support.engines.proxy import Proxy
from tests.support.engines.scripted import END, TOKEN, playing, scripted_gateway
from tests.support.engines.triton import triton_server
from tests.support.gateway import attached
from tests.support.http import ADMIN_KEY, COMPLETIONS, events, joined, wait_until
from tests.support.references.weights import (
    IDS,
    assert_scores,
    checkpoint,
    checkpoint_reference,
    small,
)

LOAD, UNLOAD = (f"models/smol/replicas/triton/{action}" for action in ("load", "unload"))


@pytest.fixture(scope="module")
def server():
    with triton_server([], checkpoint=checkpoint(0)) as server:
        yield server


def gateway_on(server, model, url, ready=True, load=True, **settings):
    server.copy_model("engine", model, checkpoint(0))
    replica = {"engine": "triton", "url": url, "model": model, "options": {"load": load}}
    return attached(replica, model=small(), admin_key=ADMIN_KEY, ready=ready, **settings)


def state_after(gateway, path):
    reply = gateway.admin(path)
    assert reply.status_code == 200, reply.text
    return reply.json()["state"]


@pytest.mark.parametrize("scheme", ["grpc", "http"])
def test_an_unload_spares_an_open_request_and_a_load_brings_the_model_back(server, scheme):
    fields = {"prompt": IDS[:7], "max_tokens": 60, "temperature": 0, "ignore_eos": True}
    with (
        gateway_on(server, scheme, getattr(server, scheme)) as gateway,
        ThreadPoolExecutor() as pool,
    ):
        with gateway.open_stream(COMPLETIONS, return_token_ids=True, **fields) as response:
            stream = events(response)
            first = next(stream)
            unloaded = pool.submit(state_after, gateway, UNLOAD)
            *rest, last = stream
        assert (len(joined([first, *rest])["token_ids"]), last) == (60, "[DONE]")
        assert (unloaded.result(), server.has_loaded(scheme)) == ("down", False)
        assert gateway.refused(COMPLETIONS, 503, prompt="a")["code"] == "model_unavailable"
        assert state_after(gateway, UNLOAD) == "down"
        for _ in range(2):
            assert (state_after(gateway, LOAD), server.has_loaded(scheme)) == ("ready", True)
        assert_scores(gateway, checkpoint_reference(0))


def test_an_unload_outlives_a_restart_and_holds_for_another_gateway(server, tmp_path):
    store = {"state_dir": str(tmp_path), "ready": False, "load": False}
    with gateway_on(server, "kept", server.http, **store) as first:
        assert state_after(first, LOAD) == "ready"
        assert state_after(first, UNLOAD) == "down"
        with gateway_on(server, "kept", server.http, **store) as second:
            second.wait_for_state("triton", "down", "unloaded by an admin call")
            assert state_after(second, LOAD) == "ready"
            first.wait_for_state("triton", "ready")


def test_a_health_check_does_not_undo_an_unload_and_a_failure_changes_nothing(server):
    async def refuse(request):
        message = "explicit model load / unload is not allowed if polling is enabled"
        return web.json_response({"error": message}, status=503)

    async def count(request):
        checks.append(request.path)
        return await proxy.forward(request)

    checks = []
    with Proxy(server.http) as proxy, gateway_on(server, "odd", proxy.start().url) as gateway:
        proxy.routes = {"/v2/repository/models/odd/unload": refuse}
        reply = gateway.admin(UNLOAD)
        assert reply.status_code == 502 and "model-control-mode" in reply.text
        assert gateway.complete("a", max_tokens=1)["replica"] == "triton"

        proxy.routes = {}
        assert state_after(gateway, UNLOAD) == "down"
        proxy.routes = {"/v2/models/odd/ready": count}
        wait_until(lambda: len(checks) >= 2)
        assert not server.has_loaded("odd")

        shutil.rmtree(server.repository / "odd")
        assert gateway.admin(LOAD).json()["error"]["code"] == "update_failed"
        gateway.wait_for_state("triton", "down", "unloaded by an admin call")


def test_it_takes_the_admin_key_and_an_engine_that_can_unload():
    path = "models/org/smol/replicas/scripted/unload"
    with scripted_gateway(admin_key=ADMIN_KEY) as gateway:
        assert gateway.admin(path, key="wrong").status_code == 401
        assert gateway.admin(path.replace("scripted", "other")).status_code == 404
        assert gateway.admin(path).json()["error"]["code"] == "unsupported_parameter"
        assert gateway.complete("a", max_tokens=1)["replica"] == "scripted"


def test_the_engine_is_told_to_unload_only_once_its_sequences_have_ended():
    async def unload_model():
        open_at_unload.append(engine.open)

    go_on, open_at_unload = Event(), []
    with scripted_gateway(admin_key=ADMIN_KEY) as gateway, ThreadPoolExecutor() as threads:
        engine = gateway.pool.replicas[0].unloadable = gateway.engine
        engine.stays_unloaded, engine.unload_model = False, unload_model
        engine.script = playing(TOKEN, go_on.is_set, END)
        reply = threads.submit(gateway.complete, "a")
        wait_until(lambda: engine.open)
        unloaded = threads.submit(gateway.admin, "models/org/smol/replicas/scripted/unload")
        wait_until(lambda: gateway.replicas("org/smol")["scripted"]["state"] == "draining")
        go_on.set()
        assert (reply.result()["finish_reason"], unloaded.result().status_code) == ("length", 200)
        assert open_at_unload == [0]
