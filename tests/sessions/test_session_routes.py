"""A session's life, owner and limits, in one process and in Valkey alike."""

import time
from contextlib import ExitStack

import anthropic
import openai
import pytest

from tests.support.agents import SessionClient
from tests.support.engines.scripted import entry, playing, scripted_gateway
from tests.support.engines.servers import valkey
from tests.support.gateway import free_port
from tests.support.http import COMPLETIONS, Client, user
from tokenport_adapters.protocol import Status, Step

KEYS = [{"name": name, "key": f"sk-{name}"} for name in ("ours", "theirs")]


@pytest.fixture(scope="module", params=["memory", "valkey"])
def store(request):
    with ExitStack() as stack:
        if request.param == "valkey":
            stack.enter_context(valkey(port := free_port()))
        yield f"redis://127.0.0.1:{port}" if request.param == "valkey" else None


@pytest.fixture
def start(store, request):
    shared = store and {"url": store, "prefix": request.node.name}
    with ExitStack() as stack:
        yield lambda *replicas, **settings: stack.enter_context(
            scripted_gateway(replicas or [{}], shared_limits=shared, **settings)
        )


def code_of(response):
    return response.status_code, response.json()["error"]["code"]


def test_both_sdks_take_the_base_url_and_a_deleted_session_is_gone(start):
    gateway = start()
    session = SessionClient(gateway, id="run-1:7", metadata={"task": 7})
    url = session.card["base_url"]
    assert url == f"{gateway.url}/sessions/run-1:7/v1"
    fields = {"model": "org/smol", "messages": user("a"), "max_tokens": 2}
    assert openai.OpenAI(base_url=url, api_key="-").models.list().data[0].id == "org/smol"
    openai.OpenAI(base_url=url, api_key="-").chat.completions.create(**fields)
    anthropic.Anthropic(base_url=url, api_key="-").messages.create(**fields)
    assert [(x["model"], x["weight_version"]) for x in session.traces()] == [("org/smol", "0")] * 2
    card = gateway.http.get("/sessions/run-1:7").json()
    assert (card["metadata"], card["traces"], card["base_url"]) == ({"task": 7}, 2, url)
    assert gateway.http.get("/sessions").json()["data"] == [{"id": "run-1:7"}]
    assert code_of(gateway.http.post("/sessions", json={"id": "run-1:7"})) == (
        409,
        "session_exists",
    )
    assert gateway.http.delete("/sessions/run-1:7").json()["deleted"]
    by_header = gateway.http.post(
        COMPLETIONS, json={"prompt": "a"}, headers={"x-session-id": "run-1:7"}
    )
    for response in (session.http.get("/traces"), session.send(COMPLETIONS, prompt="a"), by_header):
        assert code_of(response) == (404, "session_not_found")
    assert SessionClient(gateway, id="run-1:7").traces() == []


def test_a_header_that_names_no_session_is_served_and_reported(start):
    gateway = start()
    response = gateway.http.post(COMPLETIONS, json={"prompt": "a"}, headers={"x-session-id": "a"})
    assert response.headers["x-tokenport-approximated"] == "x-session-id"
    assert (
        gateway.refused(f"/sessions/a{COMPLETIONS}", 404, prompt="a")["code"] == "session_not_found"
    )


def test_the_sessions_sampling_wins(start):
    gateway = start()
    session = SessionClient(gateway, sampling={"temperature": 0.5, "max_new_tokens": 3})
    session.chat(user("a"), temperature=0, max_completion_tokens=9, top_k=4)
    session.post("/v1/responses", input="a", temperature=0, max_output_tokens=9, top_k=4)
    session.post("/v1/messages", messages=user("a"), temperature=0, max_tokens=9, top_k=4)
    found = {(x.sampling.temperature, x.sampling.top_k, x.max_tokens) for x in gateway.engine.jobs}
    assert found == {(0.5, 4, 3)}


def test_a_session_belongs_to_its_key(start):
    gateway = start(api_keys=KEYS)
    ours, theirs = (Client(gateway.url, key=each["key"]) for each in KEYS)
    SessionClient(ours, id="a").complete("a")
    assert gateway.http.get("/sessions/a/traces").status_code == 401
    for response in (theirs.http.get("/sessions/a/traces"), theirs.http.delete("/sessions/a")):
        assert code_of(response) == (404, "session_not_found")
    assert theirs.http.get("/sessions").json()["data"] == []
    assert SessionClient(theirs, id="a").traces() == []
    assert len(ours.http.get("/sessions/a/traces").json()["data"]) == 1


def test_at_a_limit_a_call_is_refused_and_every_trace_stays(start):
    limits = {"max_sessions": 1, "max_session_tokens": 300, "max_session_reply_tokens": 20}
    gateway = start(limits=limits | {"max_session_ttl": 100})
    assert "max_session_ttl" in gateway.http.post("/sessions", json={"ttl": 101}).text
    session = SessionClient(gateway)
    assert code_of(gateway.http.post("/sessions")) == (429, "limit_exceeded")
    for prompt in "ab":
        session.complete(prompt)
    assert "max_session_tokens" in session.refused(COMPLETIONS, prompt="c")["message"]
    assert len(gateway.engine.jobs) == 2
    assert "max_session_reply_tokens" in session.http.get("/traces").text
    pages = [session.http.get(f"/traces?offset={at}&limit=1").json()["data"] for at in range(3)]
    assert list(map(len, pages)) == [1, 1, 0] and pages[0] != pages[1]


def test_all_sessions_together_have_a_limit_until_one_is_deleted():
    with scripted_gateway(limits={"max_recorded_tokens": 200}) as gateway:
        first, second = SessionClient(gateway), SessionClient(gateway)
        first.complete("a")
        assert "max_recorded_tokens" in second.refused(COMPLETIONS, 429, prompt="a")["message"]
        gateway.http.delete(f"/sessions/{first.card['id']}")
        assert second.complete("a")["finish_reason"] == "length"


def test_a_session_ends_when_it_is_left_unused_but_not_during_a_call(start):
    gateway = start()
    session = SessionClient(gateway, ttl=1)
    gateway.engine.script = playing(1.5, Step((5,), (entry(5, 0),), finish="length"))
    session.complete("a")
    assert len(session.traces()) == 1
    time.sleep(1.1)
    assert "ttl" in session.http.get("/traces").json()["error"]["message"]


def test_a_session_stays_on_its_replica_while_that_serves(start):
    gateway = start(*({"name": name} for name in "abc"))
    session = SessionClient(gateway)
    (first,) = {session.complete(f"{at}")["replica"] for at in range(6)}
    gateway.engines[first].status = Status("down")
    second = session.complete("a")["replica"]
    gateway.engines[first].status = Status("ready")
    assert {session.complete(f"{at}")["replica"] for at in range(6)} == {second} != {first}


def test_a_replica_without_logprobs_is_not_used_for_a_session(start):
    gateway = start({"options": {"lacks": ["logprobs"]}})
    assert SessionClient(gateway).refused(COMPLETIONS, prompt="a")["param"] == "logprobs"


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"id": "../a"}, "id"),
        ({"temperature": 1}, "temperature"),
        ({"sampling": {"top_p": 2}}, "sampling.top_p"),
        ({"metadata": {"a": "b" * 70_000}}, "metadata"),
        ({"ttl": 0}, "ttl"),
    ],
)
def test_a_mistake_in_a_new_session_is_named(scripted, body, param):
    assert scripted.refused("/sessions", **body)["param"] == param


def test_a_sessions_memory_grows_with_its_length_and_not_with_its_square():
    with scripted_gateway([{"options": {"context_length": 20_000}}]) as gateway:
        session, ids = SessionClient(gateway, id="a"), []
        for _ in range(30):
            ids += [7] * 500
            ids += session.complete(ids, max_tokens=2, return_token_ids=True)["token_ids"]
        assert len(ids) < gateway.http.get("/sessions/a").json()["tokens"] < 1.25 * len(ids)
