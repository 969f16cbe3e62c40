"""Gateways in processes of their own share one state, through a real Valkey or a folder."""

import asyncio
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import pytest

from tests.support.agents import SessionClient, sampled
from tests.support.engines.servers import valkey
from tests.support.gateway import attached, free_port
from tests.support.http import ADMIN_KEY, COMPLETIONS, Client, user, wait_until
from tests.support.references.forward_pass import assert_close
from tests.support.references.weights import (
    IDS,
    assert_scores,
    checkpoint_gguf,
    checkpoint_reference,
    lora,
    lora_reference,
    results,
    small,
)
from tokenport.config.schema import SharedLimitsConfig
from tokenport.control.storage.redis_server import RedisServer

pytestmark = pytest.mark.slow

WEIGHTS = "models/smol/weights"


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def server(stack):
    process = stack.enter_context(valkey(port := free_port()))
    process.settings = {"shared_limits": {"url": f"redis://127.0.0.1:{port}"}}
    process.port = port
    return process


@pytest.fixture(params=["valkey", "folder"])
def store(request, tmp_path):
    if request.param == "valkey":
        return request.getfixturevalue("server").settings
    return {"state_dir": str(tmp_path / "state")}


def start(stack, store):
    """llama.cpp starts in a fraction of the time that torch takes to import."""
    replica = {"name": "a", "source": str(checkpoint_gguf(0))}
    gateway = attached(replica, model=small(), admin_key=ADMIN_KEY, ready=False, **store)
    gateway = stack.enter_context(gateway)
    gateway.http.headers["authorization"] = f"Bearer {ADMIN_KEY}"
    return gateway


def update(gateway, number, version=None):
    return gateway.admin(WEIGHTS, source=str(checkpoint_gguf(number)), version=version or number)


def test_every_change_through_one_gateway_shows_in_the_others_and_in_a_later_one(stack, store):
    first, second = start(stack, store), start(stack, store)
    reply = update(first, 1).json()
    assert reply["persistent"] and "warning" not in reply
    assert_scores(second, checkpoint_reference(1), "1")
    assert update(second, 2, version=1).json()["error"]["code"] == "version_in_use"
    assert results(update(second, 0, version="again")) == {"a": "updated"}
    assert_scores(first, checkpoint_reference(0), "again")
    for number in (1, 2):
        results(first.admin("models/smol/loras/poet", source=str(lora(number))))
        assert_scores(second, lora_reference(lora(number)), model="poet")
    second.http.post("/pause").raise_for_status()
    second.admin("models/smol/replicas/a/drain").raise_for_status()
    for each in (first, second):
        each.process.kill()
    later, last = start(stack, store), start(stack, store)
    assert later.http.get("/is_paused").json()["is_paused"]
    assert later.replicas("smol")["a"]["state"] == "draining"
    later.http.post("/resume")
    later.admin("models/smol/replicas/a/resume")
    assert_scores(last, lora_reference(lora(2)), "again", model="poet")
    last.admin("models/smol/loras/poet", method="DELETE")
    assert later.send(COMPLETIONS, model="poet", prompt="a").status_code == 404


def test_a_gateway_killed_in_mid_update_comes_back_to_the_right_version(stack, store):
    killed, other = start(stack, store), start(stack, store)
    expected = {str(number): checkpoint_reference(number).scores(IDS) for number in (0, 1)}

    def has_the_update():
        (scored,) = other.score(prompt=IDS)
        assert_close(scored["logprobs"][1:], expected[scored["weight_version"]])
        return scored["weight_version"] == "1"

    (worker,) = killed.workers()
    worker.suspend()
    checkpoint_gguf(1)
    with ThreadPoolExecutor(1) as thread, suppress(httpx.TransportError):
        updating = thread.submit(update, killed, 1)
        wait_until(lambda: killed.replicas("smol")["a"]["state"] == "loading")
        assert not has_the_update()
        killed.process.kill()
        worker.kill()
        pytest.fail(updating.result().text)
    wait_until(has_the_update)
    assert_scores(start(stack, store), checkpoint_reference(1), "1")


def test_a_lone_gateway_finishes_its_update_after_a_crash_and_never_serves_the_old(stack, tmp_path):
    gateway = start(stack, store := {"state_dir": str(tmp_path / "state")})
    shutil.copy(checkpoint_gguf(1), file := tmp_path / "step.gguf")
    (worker,) = gateway.workers()
    worker.suspend()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(gateway.admin, WEIGHTS, source=str(file), version=1)
        wait_until(lambda: gateway.replicas("smol")["a"]["state"] == "loading")
        gateway.process.kill()
        worker.kill()
    assert_scores(gateway := start(stack, store), checkpoint_reference(1), "1")
    gateway.process.kill()
    shutil.copy(checkpoint_gguf(2), file)
    gateway = start(stack, store)
    assert gateway.refused(COMPLETIONS, 503, prompt="a")["code"] == "model_unavailable"
    results(update(gateway, 2))
    assert_scores(gateway, checkpoint_reference(2), "2")


def test_a_session_and_an_abort_cross_gateways(stack, server):
    gateways = start(stack, server.settings), start(stack, server.settings)
    session = SessionClient(gateways[0], id="a", sampling={"max_tokens": 6, "seed": 1})
    history, ids = [], []
    for gateway in gateways * 2:
        history += user("Go on.")
        choice = Client(f"{gateway.url}/sessions/a").chat(history, return_token_ids=True)
        history.append({"role": "assistant", "content": choice["message"]["content"]})
        ids += choice["token_ids"]
    (trajectory,) = session.trajectories()
    assert sampled(trajectory) == ids
    assert gateways[1].http.get("/sessions/a/trajectories").json()["data"] == [trajectory]
    gateways[0].http.post("/pause")
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(gateways[1].post, "/generate", text="a", rid="mine")
        wait_until(lambda: gateways[1].metric("sequences_waiting"))
        assert gateways[0].http.post("/abort_request", json={"rid": "mine"}).json()["aborted"] == 1
        assert waiting.result()["meta_info"]["finish_reason"]["type"] == "abort"


def test_while_the_store_is_away_serving_goes_on_and_changes_are_refused(stack, server):
    gateway = start(stack, server.settings)
    results(update(gateway, 1))
    session = SessionClient(gateway)
    server.send_signal(signal.SIGKILL)
    server.wait()
    refused = [
        update(gateway, 2),
        gateway.http.post("/pause"),
        session.send(COMPLETIONS, prompt="a"),
    ]
    refused.append(gateway.admin("models/smol/loras/a", source=str(lora(1))))
    assert {each.json()["error"]["code"] for each in refused} == {"store_unavailable"}
    assert_scores(gateway, checkpoint_reference(1), "1")
    # It comes back empty, and must not take a new gateway back to the first weights.
    stack.enter_context(valkey(server.port))
    wait_until(lambda: "the store is back" in gateway.log)
    assert_scores(start(stack, server.settings), checkpoint_reference(1), "1")


def test_a_request_that_waited_out_a_pause_gets_the_adapter_that_was_loaded_meanwhile(stack):
    gateway = start(stack, {})
    results(gateway.admin("models/smol/loras/poet", source=str(lora(1))))
    gateway.http.post("/pause")
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(gateway.score, prompt=IDS, model="poet")
        wait_until(lambda: gateway.metric("sequences_waiting"))
        results(gateway.admin("models/smol/loras/poet", source=str(lora(2))))
        gateway.http.post("/resume")
        assert_close(waiting.result()[0]["logprobs"][1:], lora_reference(lora(2)).scores(IDS))


async def test_a_task_that_polls_the_store_can_always_be_cancelled(server):
    client = RedisServer(SharedLimitsConfig(**server.settings["shared_limits"]))

    async def poll():
        for _ in range(1000):
            await client.call(client.client.get("a"))

    for turns in range(1, 40):
        task = asyncio.create_task(poll())
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
    await client.close()
