import pytest

from tests.support.engines.chain import ChainEngine
from tests.support.engines.scripted import in_a_thread, scripted_config
from tests.support.gateway import serving
from tests.support.http import COMPLETIONS
from tests.support.parts import SMOL, hub_model
from tokenport.config.checks import ConfigError, parse_config


def two_models(large, small, **settings):
    entry = scripted_config([{"name": "a"}])["models"]["org/smol"]
    models = {"large": {**entry, "aliases": large}, "small": {**entry, "aliases": small}}
    return parse_config({"models": models, **settings})


@pytest.fixture(scope="module")
def gateway():
    keys = [{"name": "all", "key": "all"}, {"name": "few", "key": "few", "models": ["small"]}]
    config = two_models(["claude-*", "s*", "gpt-5[1m]"], ["claude-haiku", "*-mini"], api_keys=keys)
    with in_a_thread(config) as gateway:
        gateway.http.headers["x-api-key"] = "all"
        yield gateway


@pytest.mark.parametrize(
    ("name", "owner"),
    [
        ("claude-opus", "large"),
        ("claude-haiku", "small"),
        ("claude-mini", "large"),
        ("o4-mini", "small"),
        ("small", "small"),
        ("gpt-5[1m]", "large"),
        ("claude-opus@a", "large@a"),
    ],
)
def test_a_name_wins_over_an_alias_and_that_over_the_first_pattern(gateway, name, owner):
    assert gateway.post(COMPLETIONS, model=name, prompt="a")["model"] == owner


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("gpt-51", "model_not_found"),
        ("claude-opus:tuned", "lora_not_found"),
        ("claude-opus@b", "model_not_found"),
    ],
)
def test_a_pattern_does_not_hide_a_mistake(gateway, name, code):
    assert gateway.refused(COMPLETIONS, 404, model=name, prompt="a")["code"] == code


def test_an_alias_does_not_get_round_a_keys_models(gateway):
    def status(model):
        body = {"model": model, "prompt": "a"}
        return gateway.http.post(COMPLETIONS, json=body, headers={"x-api-key": "few"}).status_code

    assert (status("claude-haiku"), status("claude-opus")) == (200, 403)


def test_aliases_are_on_the_card_and_make_no_metric_labels(gateway):
    gateway.post(COMPLETIONS, model="claude-unusual", prompt="a")
    assert "claude" not in gateway.http.get("/metrics").text
    assert gateway.http.get("/v1/models/o4-mini").json()["aliases"] == ["claude-haiku", "*-mini"]


@pytest.mark.parametrize("taken", ["large", "gpt"])
def test_an_alias_that_names_another_model_is_refused(taken):
    with pytest.raises(ConfigError, match="already names the model 'large'"):
        two_models(["gpt"], [taken])


def test_the_flag_can_be_repeated():
    aliases = ["--alias", "gpt-*", "--alias", "default"]
    with (
        ChainEngine() as engine,
        serving(hub_model(SMOL), "--engine=vllm", "--url", engine.url, *aliases) as served,
    ):
        assert served.complete("a", model="gpt-5") and served.complete("a", model="default")
