"""The control routes of vLLM and SGLang, the trainer's port, and what a pause does to requests."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.agents import SessionClient
from tests.support.dialects import create_message, respond
from tests.support.engines.scripted import FOREVER, entry, playing, scripted_gateway
from tests.support.http import ADMIN_KEY, COMPLETIONS, Client, user, wait_until
from tokenport_adapters.protocol import Step

GENERATE = "/inference/v1/generate"
TWO_TOKENS = Step((504, 505), (entry(504, 0), entry(505, 0)))


@pytest.fixture
def gateway():
    limits = {"first_token_timeout": 0.5, "next_token_timeout": 600}
    with scripted_gateway(
        [{"name": "a"}, {"name": "b"}], admin_key=ADMIN_KEY, limits=limits
    ) as each:
        each.http.headers["authorization"] = f"Bearer {ADMIN_KEY}"
        yield each
        each.wait_until_idle()


@pytest.fixture
def later():
    with ThreadPoolExecutor(4) as threads:
        yield threads.submit


def control(gateway, path, **body):
    return gateway.http.post(path, json=body or None).raise_for_status().json()


def play(gateway, script=None):
    for engine in gateway.engines.values():
        engine.script = script or engine.count_up


def begin(gateway, later, call, *arguments, **fields):
    """Start a request that gets two tokens, and then no more from its first engine."""
    play(gateway, playing(TWO_TOKENS, FOREVER))
    before = gateway.metric("generated_tokens_total")
    future = later(call, *arguments, **fields)
    wait_until(lambda: gateway.metric("generated_tokens_total") > before)
    play(gateway)
    return future


def test_requests_wait_out_a_pause_and_no_deadline_runs(gateway, later):
    assert control(gateway, "/pause")["status"] == "paused"
    assert gateway.http.get("/is_paused").json() == {"is_paused": True}
    waiting = later(gateway.complete, "a"), later(gateway.score, prompt="a b")
    wait_until(lambda: gateway.pool.waiting == 2)
    time.sleep(1)
    assert not any(engine.jobs for engine in gateway.engines.values())
    assert control(gateway, "/resume")["status"] == "resumed"
    assert waiting[0].result()["finish_reason"] == "length" and waiting[1].result()
    assert gateway.http.get("/is_paused").json() == {"is_paused": False}


@pytest.mark.parametrize("path", ["/pause", "/pause_generation"])
def test_by_default_a_pause_ends_running_requests_with_what_they_have(gateway, later, path):
    running = [
        begin(gateway, later, gateway.complete, "a", return_token_ids=True),
        begin(gateway, later, gateway.post, "/generate", text="a"),
        begin(gateway, later, respond, gateway, input="a"),
        begin(gateway, later, create_message, gateway, messages=user("a")),
    ]
    control(gateway, path)
    choice, generated, response, message = (each.result() for each in running)
    assert (choice["finish_reason"], choice["token_ids"]) == ("abort", [504, 505])
    assert generated["meta_info"]["finish_reason"]["type"] == "abort"
    assert (response["status"], message["stop_reason"]) == ("incomplete", "pause_turn")


def test_a_pause_can_wait_for_running_requests(gateway, later):
    may_end = []
    play(gateway, playing(TWO_TOKENS, lambda: may_end, Step(finish="length")))
    running = later(gateway.complete, "a")
    wait_until(lambda: gateway.metric("generated_tokens_total"))
    pausing = later(control, gateway, "/pause?mode=wait")
    wait_until(lambda: gateway.pool.pause)
    assert not pausing.done()
    may_end.append(True)
    assert (pausing.result()["status"], running.result()["finish_reason"]) == ("paused", "length")


@pytest.mark.parametrize(
    ("pause", "body", "resume"),
    [
        ("/pause?mode=keep", {}, "/resume"),
        ("/pause_generation", {"mode": "retract"}, "/continue_generation"),
    ],
)
def test_a_kept_request_lists_each_versions_tokens(gateway, later, tmp_path, pause, body, resume):
    session = SessionClient(gateway)
    running = [
        begin(gateway, later, session.complete, "a", max_tokens=5, return_token_ids=True),
        begin(
            gateway, later, gateway.post, GENERATE, token_ids=[5], sampling_params={"max_tokens": 5}
        ),
        begin(
            gateway, later, gateway.post, "/generate", text="a", sampling_params={"max_tokens": 5}
        ),
        begin(gateway, later, create_message, gateway, True, messages=user("a"), max_tokens=5),
    ]
    control(gateway, pause, **body)
    assert not any(engine.open for engine in gateway.engines.values())
    update = control(gateway, "/update_weights_from_disk", model_path=str(tmp_path))
    assert (update["success"], update["weight_version"], update["persistent"]) == (True, "1", False)
    assert "will not outlive a restart" in update["warning"]
    assert not any(each.done() for each in running)
    control(gateway, resume)
    choice, tokens, generated, message = (each.result() for each in running)
    assert choice["token_ids"] == [504, 505, 1002, 1003, 1004]
    spans = [{"version": "0", "start": 0, "end": 2}, {"version": "1", "start": 2, "end": 5}]
    for each in (choice, tokens["choices"][0], generated["meta_info"], message, *session.traces()):
        assert (each["weight_versions"], each["weight_version"]) == (spans, "1")
    assert session.trajectories()[0]["weight_versions"] == ["0", "1"]


def test_a_pause_warns_if_requests_outlast_it(later):
    with scripted_gateway(admin_key=ADMIN_KEY, limits={"drain_timeout": 0.1}) as gateway:
        admin = Client(gateway.url, key=ADMIN_KEY)
        running = begin(gateway, later, gateway.complete, "a")
        assert "still running" in control(admin, "/pause?mode=wait")["warning"]
        control(admin, "/pause")
        assert running.result()["finish_reason"] == "abort"


def test_a_field_is_honoured_or_refused_on_the_wrong_side_of_the_url(gateway):
    control(gateway, "/pause", mode="keep")
    assert gateway.pool.pause == "keep"
    control(gateway, "/resume")
    for path, body in [("/pause?mode=wait", {"mode": "keep"}), ("/pause_generation?mode=a", {})]:
        assert gateway.refused(path, **body)["param"] == "mode"
    assert not gateway.pool.pause


def test_a_request_for_one_version_finishes_before_a_pause_that_keeps(gateway, later):
    play(gateway, playing(TWO_TOKENS, lambda: gateway.pool.pause, 0.2, Step(finish="length")))
    running = later(gateway.complete, "a", weight_version="0")
    wait_until(lambda: gateway.metric("generated_tokens_total"))
    control(gateway, "/pause?mode=keep")
    assert "weight_versions" not in running.result()


def test_the_admin_key_aborts_the_requests_of_every_key(later):
    keys = [{"name": name, "key": f"sk-{name}"} for name in "ab"]
    with scripted_gateway(api_keys=keys, admin_key=ADMIN_KEY) as gateway:
        own, other, admin = (Client(gateway.url, key=key) for key in ("sk-a", "sk-b", ADMIN_KEY))
        running = begin(gateway, later, own.post, "/generate", text="a")
        assert control(other, "/abort_request", abort_all=True) == {"aborted": 0}
        (worker,) = admin.http.get("/workers").json()["workers"]
        assert control(admin, f"{worker['url']}/abort_request", abort_all=True) == {"aborted": 1}
        assert running.result()["output_ids"] == [504, 505]


def test_switches_that_are_off_are_accepted_and_those_that_are_on_refused(scripted):
    off = {"return_routed_experts": False, "return_hidden_states": False, "token_ids_logprob": None}
    assert scripted.post("/generate", text="a", **off)["output_ids"]
    error = scripted.refused("/generate", text="a", return_entropy=True)
    assert (error["param"], error["code"]) == ("return_entropy", "unsupported_parameter")


@pytest.mark.parametrize(
    ("path", "status"),
    [("/pause?mode=later", 400), ("/pause?mod=keep", 400), ("/pause?model=other", 404)],
)
def test_a_mistaken_pause_pauses_nothing(gateway, path, status):
    assert gateway.http.post(path).status_code == status
    assert gateway.send(COMPLETIONS, prompt="a").status_code == 200


def test_a_reset_says_which_replicas_keep_their_cache():
    replicas = [{"name": "a"}, {"name": "old", "options": {"lacks": ["cache_salt"]}}]
    with scripted_gateway(replicas, admin_key=ADMIN_KEY) as gateway:
        reply = control(Client(gateway.url, key=ADMIN_KEY), "/reset_prefix_cache")
        assert not reply["success"] and "old" in reply["warning"]
        assert gateway.complete("a", model="org/smol@old")["replica"] == "old"
