"""The order of a weight update, and who is served meanwhile, on scripted engines."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from msgspec.structs import replace

from tests.support.engines.scripted import END, FOREVER, TOKEN, entry, playing, scripted_gateway
from tests.support.http import ADMIN_KEY, COMPLETIONS, LOGPROBS, events, joined, wait_until
from tests.support.references.weights import results
from tokenport.client import Client
from tokenport_adapters.errors import EngineChanged, EngineUnavailable, JobNotStarted, LoadError
from tokenport_adapters.protocol import Status, Step
from tokenport_adapters.updates import Files

WEIGHTS = "models/org/smol/weights"


@pytest.fixture
def gateway():
    with scripted_gateway([{"name": "a"}, {"name": "b"}], admin_key=ADMIN_KEY) as gateway:
        yield gateway
        gateway.wait_until_idle()


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as threads:
        yield threads


def update(gateway, step=1, **fields):
    return gateway.admin(WEIGHTS, **{"source": f"step-{step}", "version": step, **fields})


def states(gateway):
    cards = gateway.replicas("org/smol").values()
    return [f"{card['state']} {card['weight_version']}" for card in cards]


def served(gateway, **fields):
    choice = gateway.complete("a", max_tokens=1, **fields)
    return choice["replica"], choice["weight_version"]


def test_a_replica_finishes_its_sequences_on_the_old_weights_while_the_other_serves(
    gateway, threads
):
    go_on, (a, b) = Event(), gateway.engines.values()
    a.script = playing(TOKEN, go_on.is_set, TOKEN, END)
    with gateway.open_stream(COMPLETIONS, model="org/smol@a", prompt="a") as response:
        stream = events(response)
        first = next(stream)
        updating = threads.submit(update, gateway)
        wait_until(lambda: states(gateway) == ["draining 0", "ready 0"])
        assert {served(gateway) for _ in range(4)} == {("b", "0")}
        only_a = threads.submit(served, gateway, model="org/smol@a")
        wait_until(lambda: gateway.pool.waiting)
        assert (a.loaded, b.loaded) == ([], [])
        go_on.set()
        assert joined([first, *stream][:-1])["weight_version"] == "0"
    assert results(updating.result()) == {"a": "updated", "b": "updated"}
    assert only_a.result() == ("a", "1")


def test_a_stream_never_moves_to_another_version(gateway, threads):
    fail, (a, b) = Event(), gateway.engines.values()
    b.script = playing(TOKEN, fail.is_set, EngineUnavailable("it died"))
    gateway.admin("models/org/smol/replicas/a/drain").raise_for_status()
    with gateway.open_stream(COMPLETIONS, prompt="a") as response:
        stream = events(response)
        next(stream)
        gateway.admin("models/org/smol/replicas/a/resume").raise_for_status()
        updating = threads.submit(update, gateway)
        wait_until(lambda: states(gateway) == ["ready 1", "draining 0"])
        fail.set()
        assert "it died" in list(stream)[-1]["error"]["message"]
    assert results(updating.result()) and not a.jobs


def test_a_request_may_insist_on_a_version(gateway):
    assert served(gateway, weight_version=0)[1] == served(gateway, weight_version="0")[1] == "0"
    assert results(update(gateway, 7))
    for path, fields in [
        (COMPLETIONS, {"prompt": "a"}),
        (LOGPROBS, {"prompt": "a"}),
        ("/generate", {"text": "a"}),
    ]:
        response = gateway.send(path, weight_version="0", **fields)
        assert (response.status_code, response.headers["x-should-retry"]) == (409, "false")
        assert "They have: '7'" in response.json()["error"]["message"]
        assert gateway.send(path, weight_version=7, **fields).status_code == 200


def test_one_that_fails_is_left_out_until_an_update_reaches_it(gateway):
    gateway.engines["a"].load_error = LoadError("no room")
    response = update(gateway)
    assert results(response) == {"a": "failed", "b": "updated"}
    assert response.json()["replicas"][0]["reason"] == "no room"
    assert states(gateway) == ["down 0", "ready 1"]
    assert {served(gateway) for _ in range(4)} == {("b", "1")}
    assert gateway.refused(COMPLETIONS, 409, prompt="a", weight_version=0)
    assert gateway.refused(COMPLETIONS, 503, prompt="a", model="org/smol@a")
    assert update(gateway, 0).json()["error"]["code"] == "version_in_use"
    gateway.engines["a"].load_error = None
    assert results(update(gateway)) == {"a": "updated", "b": "unchanged"}


def test_if_none_takes_it_the_old_version_stays(gateway):
    for engine in gateway.engines.values():
        engine.load_error = LoadError("no room")
    assert update(gateway).status_code == 502
    assert states(gateway) == ["ready 0", "ready 0"]


def test_one_that_was_away_or_restarts_with_its_first_weights_catches_up_before_it_serves(gateway):
    a = gateway.engines["a"]
    assert results(update(gateway))
    a.status, a.load_error = Status("down"), JobNotStarted("it cannot be reached")
    assert results(update(gateway, 2)) == {"a": "pending", "b": "updated"}
    a.load_error, a.status = None, Status("ready")
    assert served(gateway, model="org/smol@a") == ("a", "2")
    a.info = replace(a.info, weight_version="0")
    assert served(gateway, model="org/smol@a") == ("a", "2")
    assert a.loaded == ["step-1", "step-2", "step-2"]


@pytest.mark.parametrize("choices", [1, 3])
def test_a_request_that_finds_its_server_restarted_waits_for_the_current_weights(gateway, choices):
    a = gateway.engines["a"]
    assert results(update(gateway))

    async def restarts(job):
        a.info, a.script = replace(a.info, weight_version="0"), a.count_up
        raise EngineChanged("its weights changed during the request")
        yield

    a.script = restarts
    reply = gateway.post(COMPLETIONS, model="org/smol@a", prompt="a", n=choices)
    assert [each["weight_version"] for each in reply["choices"]] == ["1"] * choices


def test_another_gateways_update_replaces_a_version_that_a_trainer_set_directly(tmp_path):
    settings = {"admin_key": ADMIN_KEY, "state_dir": str(tmp_path)}
    with scripted_gateway(**settings) as one, scripted_gateway(**settings) as other:
        for step in (1, 2):
            other.engine.info = replace(other.engine.info, weight_version="theirs")
            assert results(update(one, step))
            assert served(other)[1] == str(step)


def test_one_that_catches_up_is_not_given_a_newer_commit_of_a_hub_source(gateway):
    async def download(source):
        return Files(f"/hub/models--org--model/snapshots/{head * 40}")

    a, b = gateway.engines.values()
    a.inspect_weights, b.inspect_weights, head = download, download, "a"
    assert results(update(gateway, source="org/model"))
    head, a.info = "b", replace(a.info, weight_version="0")
    assert gateway.refused(COMPLETIONS, 503, prompt="a", model="org/smol@a")
    assert len(a.loaded) == 1


def test_a_passing_outage_during_an_update_is_tried_again(gateway):
    a = gateway.engines["a"]
    a.load_error = EngineUnavailable("it is not ready (status 503)")
    assert results(update(gateway)) == {"a": "pending", "b": "updated"}
    # An update that broke off can leave its server down until it is finished.
    a.status, a.load_error = Status("down"), None
    wait_until(lambda: a.loaded)
    a.status = Status("ready")
    assert served(gateway, model="org/smol@a") == ("a", "1")


def test_an_update_evicts_the_sequences_that_outlast_the_drain_timeout(threads):
    replicas, limits = [{"name": "a"}, {"name": "b"}], {"drain_timeout": 0.2}
    with scripted_gateway(replicas, admin_key=ADMIN_KEY, limits=limits) as gateway:
        a, b = gateway.engines.values()
        a.script = playing(TOKEN, FOREVER)
        moving = threads.submit(gateway.stream, COMPLETIONS, prompt="a", max_tokens=3)
        wait_until(lambda: a.open == 1)
        stuck = threads.submit(gateway.refused, COMPLETIONS, 503, model="org/smol@a", prompt="a")
        wait_until(lambda: a.open == 2)
        a.script = playing(FOREVER)
        unstarted = threads.submit(served, gateway, model="org/smol@a")
        wait_until(lambda: a.open == 3)
        a.script = a.count_up
        assert results(update(gateway)) == {"a": "updated", "b": "updated"}
        moved = joined(moving.result())
        assert (moved["replica"], moved["weight_version"], b.jobs[0].output) == ("b", "0", (1000,))
        assert "drain_timeout" in stuck.result()["message"]
        assert unstarted.result() == ("a", "1")
        gateway.wait_until_idle()


def test_a_client_that_does_not_read_cannot_hold_up_an_update():
    async def endless(job):
        while True:
            yield Step((1000,), (entry(1000, 20),))
            await asyncio.sleep(0)

    limits = {"drain_timeout": 0.2, "stalled_client_timeout": 600, "max_logprob_entries": 10**12}
    replicas = [{"options": {"context_length": 10**9}}]
    with scripted_gateway(replicas, admin_key=ADMIN_KEY, limits=limits) as gateway:
        gateway.engine.script, (replica,) = endless, gateway.pool.replicas
        with gateway.abandon(COMPLETIONS, prompt="a", max_tokens=10**8, logprobs=20, stream=True):
            wait_until(lambda: gateway.engine.open and not replica.permits_held)
            assert results(update(gateway)) == {"scripted": "updated"}
        gateway.wait_until_idle()


def test_choices_never_mix_versions_when_the_weights_change_under_a_request():
    async def changes_under_the_first(job):
        if len(engine.jobs) > 1:
            async for step in (slow if len(engine.jobs) == 2 else playing(Step((7,)), END))(job):
                yield step
            return
        await anext(playing(lambda: len(engine.jobs) == 2, TOKEN)(job))
        engine.info = replace(engine.info, weight_version="1")
        raise EngineChanged("its weights changed during the request")

    with scripted_gateway() as gateway:
        engine = gateway.engine
        slow = playing(lambda: len(engine.jobs) > 2, TOKEN, END)
        engine.script = changes_under_the_first
        choices = gateway.post(COMPLETIONS, prompt="a", n=2, return_token_ids=True)["choices"]
    assert [(each["token_ids"], each["weight_version"]) for each in choices] == [([7], "1")] * 2


def test_the_client_warns_of_a_file_that_stayed_behind_and_of_a_replica_left_out(gateway, tmp_path):
    for name in ("one", "two", "gguf"):
        (tmp_path / name).write_text(name)
    client, stale = Client(gateway.url, "org/smol", admin_key=ADMIN_KEY), {"b": tmp_path / "gguf"}
    client.update_weights(tmp_path / "one", 1, stale)
    with pytest.warns(RuntimeWarning, match="'b' was updated, but its file has not changed"):
        client.update_weights(tmp_path / "two", 2, stale)
    gateway.engines["a"].load_error = LoadError("no room")
    with pytest.warns(RuntimeWarning, match="'a' is left out: no room"):
        client.update_weights("three", "v3")
    assert client.model_version == "v3"


def test_a_shutdown_ends_an_update_that_is_waiting(threads):
    with scripted_gateway(admin_key=ADMIN_KEY, shutdown={"grace": 0}) as gateway:
        gateway.engine.script = playing(TOKEN, FOREVER)
        asking = threads.submit(gateway.send, COMPLETIONS, prompt="a")
        wait_until(lambda: gateway.engine.open)
        updating = threads.submit(update, gateway)
        wait_until(lambda: states(gateway) == ["draining 0"])
    assert updating.result().status_code == asking.result().status_code == 503


def test_a_version_names_one_set_of_weights_and_a_name_beats_a_tag():
    replicas = [{"name": name, "tags": ["all"]} for name in "ab"]
    with scripted_gateway(replicas, admin_key=ADMIN_KEY) as gateway:
        assert update(gateway, 0).status_code == 409
        assert results(update(gateway, sources={"all": "tagged", "b": "named"}))
        assert [each.loaded for each in gateway.engines.values()] == [["tagged"], ["named"]]
        assert update(gateway, source="other").status_code == 409
        for fields in ({"version": None}, {"version": "a b"}, {"source": None}):
            assert update(gateway, **fields).status_code == 400
        assert gateway.admin(WEIGHTS, key="wrong", source="a", version=2).status_code == 401
