"""LoRA adapters on the local engines, against peft."""

import json
import os
import shutil

import pytest

from tests.support.dialects import MESSAGES, RESPONSES, body_for
from tests.support.gateway import attached, run_cli, smol_config
from tests.support.http import ADMIN_KEY, COMPLETIONS, events, joined, user, wait_until
from tests.support.parts import SMOL, hub_model
from tests.support.references.forward_pass import assert_close
from tests.support.references.weights import (
    IDS,
    assert_scores,
    checkpoint,
    checkpoint_gguf,
    checkpoint_reference,
    lora,
    lora_reference,
    results,
    small,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def gateway():
    replicas = [{"name": "torch"}, {"name": "gguf", "source": str(checkpoint_gguf(0))}]
    with attached(*replicas, model=small(loras={"a": str(lora(1))}), admin_key=ADMIN_KEY) as each:
        yield each


@pytest.fixture(params=["torch", "gguf"])
def replica(request):
    return request.param


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_an_agents_route_takes_an_adapter_too(gateway, path):
    fields = {"model": "smol:a", "temperature": 0, "return_token_ids": True}
    reply = gateway.post(path, **body_for(path, user("Hi"), **fields))
    expected = lora_reference(lora(1)).greedy(reply["prompt_token_ids"], 4)
    assert (reply["token_ids"], reply["model"]) == (expected, "smol:a")


def test_scores_are_pefts_and_no_prefix_crosses_adapters(gateway, replica):
    assert (
        abs(lora_reference(lora(1)).scores(IDS) - checkpoint_reference(0).scores(IDS)).max() > 0.1
    )
    assert set(results(gateway.admin("models/smol/loras/b", source=str(lora(2)))).values()) == {
        "updated"
    }
    expected = {
        ":a": lora_reference(lora(1)),
        "": checkpoint_reference(0),
        ":b": lora_reference(lora(2)),
    }
    for name, model in expected.items():
        assert_scores(gateway, model, model=f"smol{name}@{replica}")
    fields = {"sampling_params": {"max_new_tokens": 3}, "return_logprob": True}
    mixed = gateway.post(
        "/generate",
        model=f"smol@{replica}",
        input_ids=[IDS] * 3,
        lora_path=["a", None, "b"],
        **fields,
    )
    for reply, model in zip(mixed, expected.values(), strict=True):
        values = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
        assert_close(values, model.scores(IDS + reply["output_ids"])[len(IDS) - 1 :])


def test_an_open_stream_keeps_its_adapter_through_a_replacement_and_a_removal(gateway, replica):
    path, model = "models/smol/loras/c", f"smol:c@{replica}"
    assert results(gateway.admin(path, source=str(lora(1))))
    fields = {"max_tokens": 1000, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    with gateway.open_stream(COMPLETIONS, model=model, prompt=IDS, **fields) as response:
        stream = events(response)
        first = next(stream)
        assert results(gateway.admin(path, source=str(lora(2))))
        assert_scores(gateway, lora_reference(lora(2)), model=model)
        assert gateway.admin(path, method="DELETE").json()["deleted"]
        assert (
            gateway.refused(COMPLETIONS, 404, model=model, prompt="a")["code"] == "lora_not_found"
        )
        choice = joined([first, *stream][:-1])
    expected = lora_reference(lora(1)).scores(IDS + choice["token_ids"])
    assert_close(choice["logprobs"]["token_logprobs"], expected[len(IDS) - 1 :])
    assert gateway.admin(path, method="DELETE").status_code == 404
    assert_scores(gateway, checkpoint_reference(0), model=f"smol@{replica}")


def test_a_client_can_name_only_a_registered_adapter(gateway):
    for fields in ({"lora_path": str(lora(2))}, {"model": f"smol:{lora(2)}"}):
        assert gateway.refused("/generate", 404, text="a", **fields)["code"] == "lora_not_found"
    assert gateway.admin("models/smol/loras/d", key="", source=str(lora(2))).status_code == 401
    listed = {card["id"]: card["parent"] for card in gateway.http.get("/v1/models").json()["data"]}
    assert (next(iter(listed)), listed["smol:a"]) == ("smol", "smol")


def test_a_bad_adapter_changes_nothing_and_one_for_some_replicas_is_routed(gateway, tmp_path):
    def refusal(source):
        response = gateway.admin("models/smol/loras/a", source=str(source))
        assert response.status_code == 400
        return response.json()["error"]["message"]

    shutil.copytree(lora(2), folder := tmp_path / "peft", ignore=shutil.ignore_patterns("*.gguf"))
    outcome = results(gateway.admin("models/smol/loras/e", source=str(folder)))
    assert outcome == {"torch": "updated", "gguf": "failed"}
    assert {gateway.complete("a", model="smol:e", max_tokens=1)["replica"] for _ in range(3)} == {
        "torch"
    }
    assert gateway.refused(COMPLETIONS, model="smol:e@gguf", prompt="a")["param"] == "lora"

    (shutil.copytree(lora(2), tmp_path / "saved-over") / "adapter_model.safetensors").touch()
    os.utime(next((tmp_path / "saved-over").glob("*.gguf")), (0, 0))
    assert "older than" in refusal(tmp_path / "saved-over")
    assert "adapter_config.json" in refusal(checkpoint(1))
    assert "no replica can load it" in refusal(lora(1, hub_model(SMOL)))
    shutil.copytree(folder, spoilt := tmp_path / "spoilt")
    config = json.loads((folder / "adapter_config.json").read_text())
    for change, cause in [
        ({"init_lora_weights": "pissa"}, "change the base weights"),
        ({"target_modules": ["q_proj"]}, "for another model"),
        ({"target_modules": [*config["target_modules"], "lm_head"]}, "lacks"),
    ]:
        (spoilt / "adapter_config.json").write_text(json.dumps(config | change))
        assert cause in refusal(spoilt)
    for name in ("torch", "gguf"):
        assert_scores(gateway, lora_reference(lora(1)), model=f"smol:a@{name}")
        assert_scores(gateway, checkpoint_reference(0), model=f"smol@{name}")


def test_adapters_outlast_a_crash_and_an_update_and_follow_a_reload(gateway):
    gateway.workers()[-1].kill()
    wait_until(lambda: "the worker is back" in gateway.log)
    sources = {"torch": str(checkpoint(1)), "gguf": str(checkpoint_gguf(1))}
    for name in sources:
        assert_scores(gateway, lora_reference(lora(1)), model=f"smol:a@{name}")
    assert results(gateway.admin("models/smol/weights", sources=sources, version=1))
    for name in sources:
        assert_scores(gateway, lora_reference(lora(1), checkpoint(1)), "1", model=f"smol:a@{name}")

    only = {
        "name": "gguf",
        "source": str(checkpoint_gguf(0)),
        "loras": {"z": str(next(lora(2).glob("*.gguf")))},
    }
    gateway.rewrite_config(
        smol_config(only, model=small(loras={"z": str(lora(1))}), admin_key=ADMIN_KEY)
    )
    assert gateway.admin("reload").status_code == 200
    assert_scores(gateway, lora_reference(lora(2), checkpoint(1)), "1", model="smol:z")
    assert gateway.refused(COMPLETIONS, 404, model="smol:a", prompt="a")


def test_a_bad_adapter_in_the_config_stops_the_gateway_with_the_cause(tmp_path):
    config = smol_config({"source": str(checkpoint_gguf(0))}, model=small(loras={"a": "./gone"}))
    (tmp_path / "c.yaml").write_text(json.dumps(config))
    result = run_cli("serve", "--config", tmp_path / "c.yaml", "--port", 0)
    assert result.returncode == 1
    assert f"adapter 'a': '{tmp_path}/gone' does not exist" in result.stderr
