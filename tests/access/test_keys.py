import openai
import pytest

from tests.support.engines.chain import ChainEngine
from tests.support.engines.scripted import in_a_thread, scripted_config, scripted_gateway
from tests.support.gateway import attached, run_cli
from tests.support.http import ADMIN_KEY, COMPLETIONS, Client, user
from tests.support.routes import API_ROUTES, method_of
from tokenport.config.checks import ConfigError, parse_config

KEYS = [{"name": "all", "key": "sk-all"}, {"name": "one", "key": "sk-one", "models": ["other"]}]
CONTROL = {"/pause", "/resume", "/is_paused", "/reset_prefix_cache", "/server_info", "/workers"}
CONTROL |= {"/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/get_world_size", "/flush_cache"}
CONTROL |= {"/pause_generation", "/continue_generation", "/update_weights_from_disk"}
WRONG = ["", "Bearer", "Bearer sk-al", "Bearer sk-all2", "Basic sk-all", "sk-all", "Bearer \xe9"]


@pytest.fixture(scope="module")
def gateway():
    config = scripted_config(api_keys=KEYS, admin_key=ADMIN_KEY)
    config["models"]["other"] = config["models"]["org/smol"]
    with in_a_thread(parse_config(config)) as gateway:
        yield gateway


@pytest.mark.parametrize("route", API_ROUTES, ids=lambda each: each.path_format)
def test_every_route_but_the_probes_needs_its_own_kind_of_key(gateway, route):
    def status(authorization):
        headers = {"authorization": authorization.encode("latin-1")}
        path = route.path_format.format(name="other", replica="none", lora="none", id="none")
        return gateway.http.request(method_of(route), path, headers=headers).status_code

    if route.path_format in ("/health", "/ready", "/metrics", "/version"):
        assert set(map(status, WRONG)) == {200}
        return
    assert set(map(status, WRONG)) == {401}
    needs_admin = route.path_format.startswith("/admin") or route.path_format in CONTROL
    assert (status("bearer  sk-all") == 401) == needs_admin
    assert (status(f"bearer  {ADMIN_KEY}") != 401) == (
        needs_admin or route.path.startswith(("/abort", "/v1/models"))
    )
    gateway.http.post("/resume", headers={"authorization": f"Bearer {ADMIN_KEY}"})


def test_the_sdk_sees_only_the_models_of_its_key(gateway):
    def sdk(key):
        return openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=key)

    assert [model.id for model in sdk("sk-one").models.list()] == ["other"]
    assert len(sdk("sk-all").models.list().data) == 2
    assert Client(gateway.url, "other@scripted", "sk-one").complete("a")
    with pytest.raises(openai.AuthenticationError, match="api_keys"):
        sdk("sk-two").models.list()
    for name in ("org/smol", "org/smol@scripted", "org/smol@none", ""):
        with pytest.raises(openai.PermissionDeniedError, match="may not use"):
            sdk("sk-one").chat.completions.create(model=name, messages=user("a"))
    with pytest.raises(openai.PermissionDeniedError):
        sdk("sk-one").models.retrieve("org/smol")
    error = Client(gateway.url, "none", "sk-one").refused(COMPLETIONS, 404, prompt="a")
    assert "smol" not in error["message"]


def test_without_an_admin_key_the_admin_routes_are_off(scripted):
    for key in ("None", "anything"):
        response = scripted.admin("reload", key)
        assert (response.status_code, "admin_key" in response.text) == (404, True)


def test_no_key_reaches_the_log_the_metrics_or_an_engine_and_verify_can_send_one():
    keys = [{"name": "team", "key": "sk-secret"}]
    with ChainEngine() as engine, attached(engine.replica("a"), api_keys=keys) as gateway:
        gateway.complete("a")
        reply = Client(gateway.url, key="sk-secret-but-wrong").send(COMPLETIONS, prompt="a")
        assert "--api-key" in run_cli("verify", "--url", gateway.url).stderr
        run_cli("verify", "--url", gateway.url, "--api-key", "sk-secret")
        seen = [Client(engine.url).http.get("/headers"), gateway.http.get("/metrics"), reply]
        assert "sk-secret" not in gateway.log + "".join(each.text for each in seen)
        assert gateway.requests_logged()[-1]["key"] == "team"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"api_keys": [KEYS[0], {"name": "all", "key": "sk-x"}]}, "two keys are named"),
        ({"api_keys": [KEYS[0], {"name": "b", "key": "sk-all"}]}, "same as the key of 'all'"),
        ({"api_keys": [KEYS[0]], "admin_key": "sk-all"}, "same as admin_key"),
        ({"api_keys": [{**KEYS[0], "models": ["org/smal"]}]}, "nearest is 'org/smol'"),
        ({"api_keys": [{**KEYS[0], "models": []}]}, "at least 1"),
        ({"api_keys": [{"name": "a", "key": "sk-all\n"}]}, "no line break"),
        ({"api_keys": ["sk-all"]}, "named fields"),
        ({"admin_key": ""}, "at least 1"),
        ({"shared_limits": {"url": "valkey://:sk-all@host"}}, "redis://"),
        ({"shared_limits": {"url": "redis://:sk-a/b#c@host"}}, "%2F"),
        ({"cors_origins": ["https://example.com/"]}, "no path"),
    ],
)
def test_a_mistake_in_the_keys_is_named_without_showing_a_key(settings, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        parse_config(scripted_config(**settings))
    assert "sk-" not in str(caught.value)


def test_cors_is_off_unless_configured_and_then_for_those_origins_alone(scripted):
    def allowed(gateway, origin):
        asking = {"access-control-request-method": "POST", "origin": origin}
        asking["access-control-request-headers"] = "authorization, x-stainless-os"
        first = gateway.http.options(COMPLETIONS, headers=asking)
        second = gateway.http.post(COMPLETIONS, headers={"origin": origin})
        return [each.headers.get("access-control-allow-origin") for each in (first, second)]

    page = "https://app.example"
    assert allowed(scripted, page) == [None, None]
    with scripted_gateway(cors_origins=[page], api_keys=KEYS[:1]) as gateway:
        assert allowed(gateway, page) == [page, page]
        assert allowed(gateway, "https://other.example") == [None, None]
