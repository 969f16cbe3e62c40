"""What the fields of decoding may be combined with, and how a search shares the pool."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from tests.support.engines.scripted import FOREVER, TOKEN, playing, scripted_gateway
from tests.support.http import ADMIN_KEY, COMPLETIONS, wait_until
from tokenport_adapters.errors import EngineUnavailable

BEAMS = {"num_beams": 4}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({**BEAMS, "n": 5}, "n"),
        ({**BEAMS, "best_of": 3}, "best_of"),
        ({**BEAMS, "temperature": 0.7}, "temperature"),
        ({**BEAMS, "top_p": 0.7}, "top_p"),
        ({**BEAMS, "num_beam_groups": 3, "diversity_penalty": 1}, "num_beam_groups"),
        ({**BEAMS, "num_beam_groups": 2}, "diversity_penalty"),
        ({**BEAMS, "diversity_penalty": 1}, "diversity_penalty"),
        ({**BEAMS, "force_words": ["a"], "do_sample": True}, "do_sample"),
        ({**BEAMS, "force_words": ["one two three"], "max_tokens": 2}, "max_tokens"),
        ({**BEAMS, "force_words_ids": [[10**6]]}, "force_words_ids"),
        ({**BEAMS, "constraints": [{"token_ids": [10**6]}]}, "constraints"),
        ({**BEAMS, "constraints": [{"token_ids": [5, 6]}], "max_tokens": 1}, "max_tokens"),
        ({**BEAMS, "constraints": [{}]}, "constraints[0]"),
        ({**BEAMS, "constraints": [{"token_ids": []}]}, "constraints[0].token_ids"),
        ({"constraints": [{"token_ids": [5]}]}, "constraints"),
        ({"bos_token_id": 10**6}, "bos_token_id"),
        ({**BEAMS, "penalty_alpha": 0.5, "top_k": 4}, "penalty_alpha"),
        ({**BEAMS, "guidance_scale": 2}, "guidance_scale"),
        ({**BEAMS, "response_format": {"type": "json_object"}}, "num_beams"),
        ({**BEAMS, "echo": True, "logprobs": 1}, "num_beams"),
        ({**BEAMS, "decoding_strategy": "greedy_search"}, "decoding_strategy"),
        ({**BEAMS, "decoding_strategy": "beam_search", "do_sample": True}, "do_sample"),
        ({"num_beams": 65}, "num_beams"),
        ({"decoding_strategy": "beam_search"}, "decoding_strategy"),
        ({"decoding_strategy": "sample", "temperature": 0}, "decoding_strategy"),
        ({"decoding_strategy": "fastest"}, "decoding_strategy"),
        ({"length_penalty": 2}, "length_penalty"),
        ({"force_words": ["a"]}, "force_words"),
        ({"penalty_alpha": 0.5}, "penalty_alpha"),
        ({"penalty_alpha": 0.5, "top_k": 1000}, "top_k"),
        ({"negative_prompt": "a"}, "negative_prompt"),
        ({"max_length": 1}, "max_length"),
        ({"min_length": 9, "max_tokens": 2}, "min_length"),
        ({"forced_decoder_ids": [[0, 5]]}, "forced_decoder_ids"),
        ({"forced_decoder_ids": [[1, 5]], "forced_bos_token_id": 6}, "forced_decoder_ids"),
        ({"forced_decoder_ids": [[2, 5], [2, 6]]}, "forced_decoder_ids"),
        ({**BEAMS, "force_words": ["Paris"], "stop_strings": ["ris"]}, "force_words"),
        ({**BEAMS, "force_words_ids": [[7042]], "stop_strings": ["ris"]}, "force_words_ids"),
        ({**BEAMS, "constraints": [{"token_ids": [7042]}], "stop": ["Paris"]}, "constraints"),
        ({"sequence_bias": [[[10**6], 1.0]]}, "sequence_bias"),
        ({"sequence_bias": [[[], 1.0]]}, "sequence_bias[0][0]"),
        ({"logits_processors": ["os:system"]}, "logits_processors"),
        ({"output_scores": True}, "output_scores"),
        ({"output_attentions": True}, "output_attentions"),
        ({"output_hidden_states": True}, "output_hidden_states"),
    ],
    ids=str,
)
def test_what_makes_no_sense_is_refused_by_name(scripted, fields, param):
    assert scripted.refused(COMPLETIONS, prompt="a", **fields)["param"] == param
    assert not scripted.engine.jobs


def test_neutral_values_and_those_that_cannot_matter_ask_nothing_of_an_engine(scripted):
    fields = {"use_cache": False, "pad_token_id": 0, "low_memory": True, "synced_gpus": False}
    fields |= {"output_scores": False, "num_beams": 1, "length_penalty": 1.0, "guidance_scale": 1}
    fields |= {"renormalize_logits": True, "eos_token_id": 2, "sequence_bias": [[[7], 2.0]]}
    for more in (fields, {"logit_bias": {"7": 2.0}}):
        scripted.complete("a", seed=1, **more)
    first, second = scripted.engine.jobs
    assert first == second


def test_max_time_ends_a_sequence_with_what_it_has(scripted):
    scripted.engine.script = playing(TOKEN, FOREVER)
    choice = scripted.complete("a", max_time=0, return_token_ids=True)
    assert (choice["token_ids"], choice["finish_reason"]) == ([1000], "length")
    scripted.engine.reset()
    assert len(scripted.complete("a", max_time=0, return_token_ids=True, **BEAMS)["token_ids"]) == 1


def test_a_models_defaults_may_name_a_search_and_a_request_may_undo_it():
    defaults = {"num_beams": 2, "length_penalty": 2.0, "max_length": 4, "temperature": 0.5}
    with scripted_gateway(model={"defaults": defaults}) as gateway:
        choice = gateway.complete([5], return_token_ids=True)
        assert (choice["token_ids"], choice["score"]) == ([7] * 3, -1.5 / 9)
        assert "score" not in gateway.complete([5] * 9, num_beams=1)


def test_a_requests_least_length_lifts_the_models_default():
    with scripted_gateway(model={"defaults": {"min_length": 8}}) as gateway:
        for fields in ({}, {"min_new_tokens": 3}, {"min_tokens": 0}):
            gateway.complete([5], **fields)
        assert [job.sampling.min_tokens for job in gateway.engine.jobs] == [7, 3, 0]
        assert "nearest" not in gateway.refused(COMPLETIONS, prompt="a", top_h=0.4)["message"]


def test_a_search_outlives_a_replica_holds_off_an_update_and_pays_for_its_prompt_once():
    go_on = Event()
    with scripted_gateway([{"name": "a"}, {"name": "b"}], admin_key=ADMIN_KEY) as gateway:
        a, b = gateway.engines.values()

        async def dying(job):
            if len(job.prompt) > 2:
                raise EngineUnavailable("it died")
            async for step in a.count_up(job):
                yield step

        async def waiting(job):
            while not go_on.is_set():
                await asyncio.sleep(0.01)
            async for step in b.count_up(job):
                yield step

        a.script, b.script = dying, waiting
        with ThreadPoolExecutor(2) as threads:
            reply = threads.submit(gateway.complete, [5], max_tokens=6, **BEAMS)
            wait_until(lambda: b.open)
            update = threads.submit(gateway.admin, "models/org/smol/weights", source="s", version=1)
            wait_until(lambda: gateway.replicas("org/smol")["b"]["state"] == "draining")
            go_on.set()
            assert (reply.result()["replica"], reply.result()["weight_version"]) == ("b", "0")
            assert update.result().status_code == 200
        assert gateway.metric("prompt_tokens_total") == 1
        gateway.wait_until_idle()


def test_a_search_can_be_aborted_or_abandoned(scripted):
    async def stalling(job):
        if len(job.prompt) > 2:
            await asyncio.sleep(FOREVER)
        async for step in scripted.engine.count_up(job):
            yield step

    scripted.engine.script = stalling
    fields = {"input_ids": [5], "rid": "r", "sampling_params": {"n": 2, **BEAMS}}
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(scripted.post, "/generate", **fields)
        wait_until(lambda: any(len(job.prompt) == 3 for job in scripted.engine.jobs))
        scripted.post("/abort_request", rid="r")
        best, _ = reply.result()
    assert (best["output_ids"], best["meta_info"]["finish_reason"]) == ([7, 7], {"type": "abort"})
    with scripted.abandon(COMPLETIONS, prompt=[5, 5, 5], **BEAMS):
        wait_until(lambda: scripted.engine.open)
