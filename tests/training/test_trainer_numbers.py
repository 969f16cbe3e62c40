"""Chosen ids, sampling masks and vLLM's token-level route on the local engines."""

import base64
import io

import numpy as np
import pytest
import torch
from transformers import LogitsProcessorList, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.support.gateway import run_cli
from tests.support.http import ADMIN_KEY, COMPLETIONS, LOGPROBS, Client, user
from tests.support.parts import SMOL
from tests.support.references.forward_pass import assert_close, reference
from tests.support.references.weights import IDS, checkpoint_reference

pytestmark = pytest.mark.slow

GENERATE, PROMPT, CHOSEN = "/inference/v1/generate", IDS[:9], [900, 7, 31000]


@pytest.fixture(params=["torch", "gguf"])
def client(fleet, request):
    return Client(fleet.trainer.url, f"smol@{request.param}")


def rows_after(prompt, output, temperature=1.0):
    return checkpoint_reference(0).logprobs(prompt + output, temperature)[len(prompt) - 1 : -1]


def test_the_trainers_port_needs_no_key_and_the_other_still_does(fleet):
    assert fleet.trainer.http.get("/server_info").status_code == 200
    assert fleet.send(COMPLETIONS, prompt="a").status_code == 401
    for path in ("/pause", "/v1/load_lora_adapter", "/update_weights_from_disk", "/flush_cache"):
        assert Client(fleet.url, key="sk-team").send(path).status_code == 401
    assert Client(fleet.url, key=ADMIN_KEY).http.get("/is_paused").status_code == 200
    page = {"origin": "http://localhost.example.com"}
    assert fleet.trainer.http.post("/pause", headers=page).status_code == 403
    assert f"no key at {fleet.trainer.url}" in fleet.log


def test_a_trainers_host_without_a_port_is_a_mistake():
    assert "--trainer-port" in run_cli("serve", "a", "--trainer-host", "127.0.0.1").stderr


@pytest.mark.parametrize("path", ["/reset_prefix_cache", "/flush_cache"])
def test_after_a_reset_no_earlier_prefix_is_used(client, path):
    def cached():
        reply = client.post("/generate", input_ids=IDS, sampling_params={"max_new_tokens": 1})
        return reply["meta_info"]["cached_tokens"]

    cached()
    assert cached() > 0
    assert client.http.post(path).json()["success"]
    assert cached() == 0 < cached()


def test_the_token_route_gives_true_logprobs_whole_and_streamed(client):
    fields = {"token_ids": PROMPT, "sampling_params": {"max_tokens": 6, "logprobs": 3, "seed": 1}}
    reply = client.post(GENERATE, **fields, return_token_ids=True, request_id="mine")
    assert (reply["request_id"], reply["prompt_token_ids"]) == ("mine", PROMPT)
    (choice,) = reply["choices"]
    assert choice["weight_versions"] == [{"version": "0", "start": 0, "end": 6}]
    assert choice["sampling_mask"] is None
    ids, content = choice["token_ids"], choice["logprobs"]["content"]
    for token, row, entry in zip(ids, rows_after(PROMPT, ids), content, strict=True):
        others = [each for each in np.argsort(-row)[:3].tolist() if each != token][:2]
        assert [each["token_id"] for each in entry["top_logprobs"]] == [token, *others]
        assert_close([each["logprob"] for each in entry["top_logprobs"]], row[[token, *others]])
    *chunks, last = client.stream(GENERATE, **fields, stream_options={"include_usage": True})
    assert [token for each in chunks for token in each["choices"][0]["token_ids"]] == ids
    assert last["usage"] == reply["usage"]


def test_chosen_ids_are_scored_at_each_sampled_position_in_every_shape(client):
    fields = {"max_tokens": 4, "seed": 3, "temperature": 0.7, "logprob_token_ids": CHOSEN}
    as_ids = {"return_token_ids": True, "return_tokens_as_token_ids": True}
    choice = client.complete(PROMPT, logprobs=1, **fields, **as_ids)
    expected = rows_after(PROMPT, choice["token_ids"], 0.7)[:, CHOSEN]
    tops = choice["logprobs"]["top_logprobs"]
    assert_close([[top[f"token_id:{each}"] for each in CHOSEN] for top in tops], expected)
    reply = client.post(GENERATE, token_ids=PROMPT, sampling_params=fields)
    content = reply["choices"][0]["logprobs"]["content"]
    assert_close([[x["logprob"] for x in each["top_logprobs"][1:]] for each in content], expected)
    chat = client.post(
        "/v1/chat/completions", messages=user("a"), logprobs=True, **fields, **as_ids
    )
    (choice,) = chat["choices"]
    found = [[x["logprob"] for x in y["top_logprobs"][1:]] for y in choice["logprobs"]["content"]]
    assert_close(found, rows_after(chat["prompt_token_ids"], choice["token_ids"], 0.7)[:, CHOSEN])


def test_sglangs_chosen_ids_cover_the_prompt_and_the_output(client):
    fields = {"return_logprob": True, "logprob_start_len": 2, "token_ids_logprob": CHOSEN}
    reply = client.post("/generate", input_ids=PROMPT, sampling_params={"max_tokens": 3}, **fields)
    meta = reply["meta_info"]
    first, *rows = meta["input_token_ids_logprobs"] + meta["output_token_ids_logprobs"]
    assert first is None and all([entry[1] for entry in row] == CHOSEN for row in rows)
    expected = rows_after(PROMPT[:3], PROMPT[3:] + reply["output_ids"])[:, CHOSEN]
    assert_close([[entry[0] for entry in row] for row in rows], expected)


def test_a_teacher_scores_other_ids_at_each_position_even_of_a_cached_prompt(client):
    ids, expected = IDS[:60], checkpoint_reference(0).logprobs(IDS[:60], 2.0)
    lists = [[100 + at, 5000 - at][: at % 3] for at in range(len(ids))]
    client.score(prompt=ids, temperature=2)
    for given, start in ((lists, 1), (lists[40:], 40), ([lists], 59)):
        (scored,) = client.score(prompt=ids, temperature=2, start=start, logprob_token_ids=given)
        assert scored["chosen_logprobs"][:start] == [None] * start
        for at, row in list(enumerate(scored["chosen_logprobs"]))[start:]:
            assert [each["id"] for each in row] == lists[at]
            assert_close([each["logprob"] for each in row], expected[at - 1, lists[at]])
    assert "chosen_logprobs" not in client.score(prompt=ids, temperature=2)[0]
    for wrong in (lists[3:], [49152], [lists, lists]):
        error = client.refused(LOGPROBS, prompt=ids, logprob_token_ids=wrong)
        assert error["param"] == "logprob_token_ids"


@pytest.mark.parametrize("prompt_logprobs", [None, 1])
def test_vllms_table_of_a_prompts_chosen_ids_has_its_padding(client, prompt_logprobs):
    sampling = {"prompt_logprob_token_ids": [[5, 6], [-1, 7], [8]], "prompt_logprob_start": 5}
    sampling |= {"max_tokens": 1, "prompt_logprobs": prompt_logprobs}
    reply = client.post(GENERATE, token_ids=PROMPT, sampling_params=sampling)
    rows = checkpoint_reference(0).logprobs(PROMPT)
    table = np.load(io.BytesIO(base64.b64decode(reply["prompt_token_id_logprobs"])))
    assert_close(table, [rows[5, [5, 6]], [-np.inf, rows[6, 7]], [rows[7, 8], -np.inf]])


@pytest.mark.parametrize(
    ("filters", "warpers"),
    [
        ({"top_k": 7}, [TopKLogitsWarper(7)]),
        ({"top_k": 30, "top_p": 0.6}, [TopKLogitsWarper(30), TopPLogitsWarper(0.6)]),
        ({"min_p": 0.5}, [MinPLogitsWarper(0.5)]),
    ],
)
def test_a_mask_is_what_the_filters_left_and_logprobs_are_normalised_over_it(
    client, filters, warpers
):
    fields = {"max_tokens": 5, "temperature": 0.8, "seed": 2, "logprobs": 0, **filters}
    (choice,) = client.post(GENERATE, token_ids=PROMPT, sampling_params=fields)["choices"]
    ids, masks = choice["token_ids"], choice["sampling_mask"]
    left = LogitsProcessorList(warpers)(None, torch.tensor(rows_after(PROMPT, ids, 0.8)))
    assert masks == [row.isfinite().nonzero()[:, 0].tolist() for row in left]
    expected = left.log_softmax(-1)[range(5), ids]
    assert_close([each["logprob"] for each in choice["logprobs"]["content"]], expected)
    chunks = client.stream(COMPLETIONS, prompt=PROMPT, return_sampling_mask=True, **fields)
    assert [mask for each in chunks for mask in each["choices"][0]["sampling_mask"]] == masks
    del fields["logprobs"]
    reply = client.post(
        "/generate", input_ids=PROMPT, sampling_params=fields, return_sampling_mask=True
    )
    assert reply["meta_info"]["output_token_sampling_mask"] == masks


def test_a_dense_model_refuses_to_name_experts(client):
    error = client.refused(COMPLETIONS, prompt="a", return_routed_experts=True)
    assert (error["param"], error["code"]) == ("return_routed_experts", "unsupported_parameter")


def test_a_real_vllm_scores_chosen_ids_and_refuses_what_it_lacks(vllm_gateway):
    fields = {"max_tokens": 40, "logprob_token_ids": CHOSEN, "ignore_eos": True}
    (choice,) = vllm_gateway.post(GENERATE, token_ids=PROMPT, sampling_params=fields)["choices"]
    expected = reference(SMOL).logprobs(PROMPT + choice["token_ids"])[len(PROMPT) - 1 : -1, CHOSEN]
    tops = [
        {x["token_id"]: x["logprob"] for x in y["top_logprobs"]}
        for y in choice["logprobs"]["content"]
    ]
    assert_close([[top[each] for each in CHOSEN] for top in tops], expected)
    for name in ("return_sampling_mask", "return_routed_experts"):
        assert vllm_gateway.refused(COMPLETIONS, prompt="a", **{name: True})["param"] == name
