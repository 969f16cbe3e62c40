"""Weight updates and adapters on vLLM, attached and owned."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import islice
from threading import Event

import httpx
import peft
import pytest
from aiohttp import web

from tests.support.engines.proxy import Proxy
from tests.support.engines.servers import VLLM_ON_A_CPU, vllm_python, vllm_server
from tests.support.gateway import attached
from tests.support.http import ADMIN_KEY, COMPLETIONS, LOOPBACK, events, joined, wait_until
from tests.support.parts import SMOL, hub_model
from tests.support.references.forward_pass import Reference, assert_close, reference
from tests.support.references.weights import (
    IDS,
    assert_scores,
    checkpoint,
    checkpoint_reference,
    lora,
    lora_reference,
    results,
    small,
    untied,
)

pytestmark = pytest.mark.large

WEIGHTS = "models/smol/weights"
FOR_TRAINING = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}


@pytest.fixture(scope="module")
def server():
    flags = ["--max-model-len=256", "--enable-lora", "--max-num-seqs=4"]
    with (
        vllm_server(untied(0), *flags, variables=FOR_TRAINING) as url,
        httpx.Client(base_url=url, timeout=120, **LOOPBACK) as http,
    ):
        yield http


def in_front_of(server, **model):
    replica = {"engine": "vllm", "url": str(server.base_url)}
    return attached(replica, model=model, admin_key=ADMIN_KEY)


def with_a_store(url, folder):
    replica, model = {"engine": "vllm", "url": url}, {"source": str(untied(0))}
    return attached(replica, model=model, admin_key=ADMIN_KEY, state_dir=str(folder))


def reload_behind_its_back(server, folder, label):
    server.post("/pause?mode=wait")
    call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
    server.post("/collective_rpc", json=call)
    server.post("/update_weight_version", json={"new_version": label})
    server.post("/resume")


def test_a_model_with_tied_embeddings_is_never_reloaded_in_place(server):
    with in_front_of(server, **small()) as gateway:
        response = gateway.admin(WEIGHTS, source=str(checkpoint(1)), version=1)
        assert "tied embeddings" in response.json()["error"]["message"]
        assert gateway.replicas("smol")["vllm"]["weight_version"] == "0"


def test_a_server_without_the_routes_says_what_it_needs(vllm_url):
    with attached({"engine": "vllm", "url": vllm_url}, admin_key=ADMIN_KEY) as gateway:
        refusal = gateway.admin(WEIGHTS, source=str(hub_model(SMOL)), version=1).text
        assert "VLLM_SERVER_DEV_MODE" in refusal
        assert "--enable-lora" in gateway.admin("models/smol/loras/a", source=str(lora(1))).text
        assert_scores(gateway, reference(SMOL), "0")


def test_base_replies_are_exact_among_an_adapters_on_a_server_with_one_slot(server):
    """vLLM's CPU build would apply that slot to every sequence of a mixed batch."""
    adapter, done = lora(1, untied(0)), Event()

    def begin_and_leave_adapter_streams():
        fields = {"model": "smol:a", "prompt": "a", "max_tokens": 200, "ignore_eos": True}
        while not done.is_set():
            with gateway.open_stream(COMPLETIONS, **fields) as response:
                assert len(list(islice(events(response), 5))) == 5

    model = {"source": str(untied(0)), "loras": {"a": str(adapter)}}
    with in_front_of(server, **model) as gateway, ThreadPoolExecutor(2) as threads:
        others = [threads.submit(begin_and_leave_adapter_streams) for _ in range(2)]
        try:
            for attempt in range(4):
                assert_scores(gateway, Reference(untied(0)), cache_salt=str(attempt))
            assert_scores(gateway, lora_reference(adapter, untied(0)), model="smol:a")
        finally:
            done.set()
        for each in others:
            each.result()
        gateway.admin("models/smol/loras/a", method="DELETE")
        wait_until(lambda: len(server.get("/v1/models").json()["data"]) == 1)


def test_an_adapter_of_the_output_head_is_refused(server, tmp_path):
    config = peft.LoraConfig(target_modules=["lm_head"])
    peft.get_peft_model(Reference(untied(0)).model, config).save_pretrained(tmp_path)
    with in_front_of(server, source=str(untied(0))) as gateway:
        assert "mix_loras" in gateway.admin("models/smol/loras/a", source=str(tmp_path)).text


def test_an_attached_server_is_reloaded_and_its_own_version_is_believed(server, tmp_path):
    adapter = lora(1, untied(0))
    with in_front_of(server, source=str(untied(0)), loras={"a": str(adapter)}) as gateway:
        assert_scores(gateway, Reference(untied(0)), "0")
        assert gateway.admin(WEIGHTS, source=str(tmp_path), version=1).status_code == 400
        assert results(gateway.admin(WEIGHTS, source=str(untied(1)), version=1))
        assert server.get("/weight_info").json() == {"weight_version": "1"}
        assert_scores(gateway, Reference(untied(1)), "1")
        assert_scores(gateway, lora_reference(adapter, untied(1)), "1", model="smol:a")

        # All that a gateway sees of a restart.
        (card,) = [each for each in server.get("/v1/models").json()["data"] if each["parent"]]
        server.post("/v1/unload_lora_adapter", json={"lora_name": card["id"]})
        reload_behind_its_back(server, untied(0), "default")
        wait_until(lambda: gateway.log.count("now serves version '1'") == 2)
        assert_scores(gateway, lora_reference(adapter, untied(1)), "1", model="smol:a")

        reload_behind_its_back(server, untied(2), "theirs")
        response = gateway.send(COMPLETIONS, prompt="a", max_tokens=1)
        assert response.status_code == 503 or '"weight_version":"theirs"' in response.text
        wait_until(lambda: gateway.replicas("smol")["vllm"]["weight_version"] == "theirs")
        assert_scores(gateway, Reference(untied(2)), "theirs")

        gateway.admin("models/smol/loras/a", method="DELETE")
        wait_until(lambda: len(server.get("/v1/models").json()["data"]) == 1)


@contextmanager
def asking_all_along(gateway, **fields):
    """Sends requests during the block, all of which must succeed. Yields their choices."""
    choices, done = [], Event()
    fields |= {"prompt": IDS, "max_tokens": 4, "ignore_eos": True}
    fields |= {"logprobs": 0, "return_token_ids": True}

    def ask(is_streamed):
        while not done.is_set():
            whole = None if is_streamed else gateway.complete(**fields)
            choices.append(whole or joined(gateway.stream(COMPLETIONS, **fields)))

    with ThreadPoolExecutor(2) as threads:
        askers = [threads.submit(ask, is_streamed) for is_streamed in (False, True)]
        try:
            yield choices
            count = len(choices)
            wait_until(lambda: len(choices) >= count + 6 or any(each.done() for each in askers))
        finally:
            done.set()
        for each in askers:
            each.result()


def assert_sampled_from(expected, choice):
    scores = expected.scores(IDS + choice["token_ids"])[len(IDS) - 1 :]
    assert_close(choice["logprobs"]["token_logprobs"], scores)


def test_an_update_through_one_gateway_fails_no_request_of_another(server):
    reload_behind_its_back(server, untied(0), "default")
    model = {"source": str(untied(0))}
    with (
        in_front_of(server, **model) as one,
        in_front_of(server, **model) as other,
        asking_all_along(other) as choices,
    ):
        for version in (1, 2):
            assert results(one.admin(WEIGHTS, source=str(untied(version)), version=version))
            assert other.complete(IDS, max_tokens=1)["weight_version"] == str(version)
    for version in {choice["weight_version"] for choice in choices}:
        expected = Reference(untied(int(version)))
        for choice in [each for each in choices if each["weight_version"] == version][:5]:
            assert_sampled_from(expected, choice)


def test_replacing_an_adapter_through_one_gateway_leaves_the_other_its_own(server):
    reload_behind_its_back(server, untied(0), "default")
    old, new = lora(1, untied(0)), lora(2, untied(0))
    model = {"source": str(untied(0)), "loras": {"a": str(old)}}
    with in_front_of(server, **model) as one, in_front_of(server, **model) as other:
        with asking_all_along(other, model="smol:a") as choices:
            assert results(one.admin("models/smol/loras/a", source=str(new)))
            wait_until(lambda: other.log.count("attached") == 2)
        assert_sampled_from(lora_reference(old, untied(0)), choices[-1])
        assert_scores(one, lora_reference(new, untied(0)), model="smol:a")
        for gateway in (one, other):
            gateway.admin("models/smol/loras/a", method="DELETE")
        wait_until(lambda: len(server.get("/v1/models").json()["data"]) == 1)


def test_gateways_with_a_store_update_their_server_once_and_share_its_adapters(server, tmp_path):
    reload_behind_its_back(server, untied(0), "default")
    start = partial(with_a_store, str(server.base_url), tmp_path)
    # Nothing else runs during a scoring, which would end this server until an adapter is known.
    with start() as one, start() as other:
        with asking_all_along(other):
            assert results(one.admin(WEIGHTS, source=str(untied(1)), version=1))
        assert_scores(other, Reference(untied(1)), "1")
        assert "now serves" not in other.log
        for adapter in (lora(1, untied(0)), lora(2, untied(0))):
            with asking_all_along(other):
                assert results(one.admin("models/smol/loras/a", source=str(adapter)))
            assert_scores(other, lora_reference(adapter, untied(1)), "1", model="a")
    # The server restarts while no gateway runs.
    reload_behind_its_back(server, untied(0), "default")
    with start() as later:
        assert_scores(later, lora_reference(adapter, untied(1)), "1", model="a")
        later.admin("models/smol/loras/a", method="DELETE")
        wait_until(lambda: len(server.get("/v1/models").json()["data"]) == 1)


def delayed(proxy, seconds, calls=None):
    """A route that is slow to reach the server, and notes each call."""

    async def handle(request):
        if calls is not None:
            calls.append(request.path)
        await asyncio.sleep(seconds)
        return await proxy.forward(request)

    return handle


def test_a_gateway_that_has_not_noticed_an_update_does_not_repeat_it(server, tmp_path):
    reload_behind_its_back(server, untied(0), "default")
    with Proxy(str(server.base_url)) as proxy:
        proxy.start()
        with with_a_store(proxy.url, tmp_path) as one, with_a_store(proxy.url, tmp_path) as other:
            proxy.routes["/pause"] = delayed(proxy, 0, pauses := [])
            for version in (1, 2):
                other.process.send_signal(signal.SIGSTOP)
                with ThreadPoolExecutor(1) as thread:
                    fields = {"source": str(untied(version)), "version": version}
                    updating = thread.submit(one.admin, WEIGHTS, **fields)
                    try:
                        wait_until(lambda v=version: f"now serves version '{v}'" in one.log)
                        # It reads the store long before it has attached again.
                        proxy.routes["/detokenize"] = delayed(proxy, 1)
                    finally:
                        other.process.send_signal(signal.SIGCONT)
                    assert "warning" not in updating.result().json()
                del proxy.routes["/detokenize"]
                assert len(pauses) == version
                assert_scores(other, Reference(untied(version)), str(version))


def test_gateways_with_a_store_never_reload_a_restarted_server_at_the_same_time(server, tmp_path):
    reload_behind_its_back(server, untied(0), "default")
    with Proxy(str(server.base_url)) as proxy:
        proxy.start()
        with with_a_store(proxy.url, tmp_path) as one, with_a_store(proxy.url, tmp_path) as other:
            assert results(one.admin(WEIGHTS, source=str(untied(1)), version=1))
            # Both gateways run a health check in this time, and find the first weights.
            proxy.routes["/pause"] = delayed(proxy, 4, pauses := [])
            reload_behind_its_back(server, untied(0), "default")
            wait_until(lambda: pauses)
            for gateway in (one, other):
                assert_scores(gateway, Reference(untied(1)), "1")
            assert len(pauses) == 1

            reload_behind_its_back(server, untied(0), "default")
            wait_until(lambda: len(pauses) == 2)
            proxy.routes["/pause"] = delayed(proxy, 0, pauses)
            # One of them is still loading version 1, which must not land on top of version 2.
            with ThreadPoolExecutor(2) as threads:
                fields = {"source": str(untied(2)), "version": 2}
                replies = threads.map(lambda each: each.admin(WEIGHTS, **fields), (one, other))
                assert sorted(results(each)["vllm"] for each in replies) == ["unchanged", "updated"]
            for gateway in (one, other):
                assert_scores(gateway, Reference(untied(2)), "2")
            assert len(pauses) == 3


def test_a_passing_503_at_any_step_does_not_fail_an_update(server):
    reload_behind_its_back(server, untied(0), "default")
    with Proxy(str(server.base_url)) as proxy:

        async def refuses_once(request):
            del proxy.routes[request.path]
            return web.Response(status=503)

        replica = {"engine": "vllm", "url": proxy.start().url}
        with attached(replica, model={"source": str(untied(0))}, admin_key=ADMIN_KEY) as gateway:
            steps = ("/pause", "/update_weight_version", "/collective_rpc", "/resume")
            proxy.routes = dict.fromkeys([*steps, "/v1/load_lora_adapter"], refuses_once)
            response = gateway.admin(WEIGHTS, source=str(untied(1)), version=1)
            assert results(response) == {"vllm": "updated"}
            adapter = lora(1, untied(0))
            assert results(gateway.admin("models/smol/loras/a", source=str(adapter)))
            assert_scores(gateway, lora_reference(adapter, untied(1)), "1", model="smol:a")
            assert not proxy.routes


def test_the_gateways_own_server_is_restarted_with_the_new_weights_and_its_adapters():
    options = {"command": str(vllm_python()), "env": VLLM_ON_A_CPU, "dtype": "float32"}
    replica = {"engine": "vllm", "options": options | {"enforce_eager": True, "max_num_seqs": 4}}
    model = small(context_length=256, loras={"a": str(lora(1))})
    with attached(replica, model=model, admin_key=ADMIN_KEY) as gateway:
        assert_scores(gateway, checkpoint_reference(0), "0")
        assert_scores(gateway, lora_reference(lora(1)), "0", model="smol:a")
        assert results(gateway.admin(WEIGHTS, source=str(checkpoint(1)), version=1))
        assert_scores(gateway, lora_reference(lora(1), checkpoint(1)), "1", model="smol:a")
        assert_scores(gateway, checkpoint_reference(1), "1")
