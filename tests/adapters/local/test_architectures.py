"""Sliding-window, chunked, hybrid and recurrent models are batched, and reuse their prefixes."""

import itertools
import random
from copy import deepcopy
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from tests.support.engines.drive import Driver
from tests.support.parts import converted, require
from tests.support.references.forward_pass import Reference, assert_close
from tests.support.references.weights import random_model
from tokenport_adapters.errors import LoadError
from tokenport_adapters.local.drafts.draft_loader import load_speculator
from tokenport_adapters.local.transformers.batching.kv_blocks import KVBlock
from tokenport_adapters.local.transformers.batching.packing import PackedBatch
from tokenport_adapters.local.transformers.causal_lm import CausalLM
from tokenport_adapters.local.transformers.load import load as load_transformers
from tokenport_adapters.protocol import Job, Sampling, Scoring, TensorRequest
from tokenport_adapters.registry import ReplicaSpec

TOLERANCE = 1e-4
WINDOWED = ["mistral", "gemma3_text", "gemma4_text", "gpt_oss", "olmo3", "llama4_text"]
RECURRENT = ["qwen3_next", "qwen3_5_text", "lfm2", "granitemoehybrid", "falcon_h1"]
RECURRENT += ["mamba2", "mamba"]
AS_GGUF = ["cohere2", "lfm2", "granitemoehybrid", "mamba"]
CASES = [("transformers", each) for each in ["llama", *WINDOWED, *RECURRENT]]
CASES += [("llama.cpp", each) for each in AS_GGUF]
SLOTS = 6


class Served:
    """A runner beside the plain model that it must agree with."""

    def __init__(self, runner, reference):
        self.runner, self.reference, self._capacity = runner, reference, runner.capacity
        self.restart()

    def restart(self, **limits):
        """Empty the cache, and take a new scheduler within these limits."""
        for slot in range(self._capacity.slots):
            self.runner.truncate(slot, 0)
        self.runner.capacity = replace(self._capacity, **limits)
        self.driver, self.rng = Driver(self.runner), random.Random(0)

    def tokens(self, count):
        return [self.rng.randrange(100, 1000) for _ in range(count)]

    def run(self, *jobs):
        outcomes = self.driver.run(jobs)
        for job, outcome in zip(jobs, outcomes, strict=True):
            self.check(job, outcome)
        return outcomes

    def check(self, job, outcome, reference=None):
        assert (outcome.failure, len(outcome.ids)) == (None, job.max_tokens)
        first = job.scoring.start if job.scoring else len(job.prompt)
        ids = job.prompt + outcome.ids
        logprobs = (reference or self.reference).logprobs(ids)
        expected = logprobs[np.arange(first - 1, len(ids) - 1), ids[first:]]
        assert_close(outcome.scores + outcome.logprobs, expected, TOLERANCE)
        for token, value in outcome.next or ():
            assert_close(value, logprobs[len(job.prompt) - 1, token], TOLERANCE)


def sampled(prompt, count, seed=0, **fields):
    return Job(prompt, count, seed=seed, logprobs=0, **fields)


@pytest.fixture(scope="module")
def serve(tiny_model, tmp_path_factory):
    @cache
    def load(engine, architecture):
        options = {"max_sequences": SLOTS}
        if engine == "transformers":
            folder = tmp_path_factory.mktemp(architecture)
            random_model(architecture, vocab_size=1000).save_pretrained(folder)
            runner = load_transformers(ReplicaSpec("a", str(folder), options)).runner
        else:
            require("llama_cpp")
            from tokenport_adapters.local.llamacpp.load import load as load_gguf

            file = converted(folder := tiny_model(architecture))
            runner = load_gguf(ReplicaSpec("a", str(file), options, context_length=256)).runner
        return Served(runner, Reference(folder))

    return load


@pytest.fixture(params=CASES, ids="-".join)
def served(request, serve):
    (served := serve(*request.param)).restart()
    return served


def test_a_sequence_alone_is_exact_past_the_window(served):
    served.restart(batch_tokens=16)
    served.run(sampled(served.tokens(1), 20))
    served.run(sampled(served.tokens(70), 12, scoring=Scoring()))


def test_a_batch_of_uneven_lengths_is_exact(served):
    lengths = [(1, 30), (2, 9), (12, 20), (14, 25), (15, 3), (41, 14), (5, 10), (23, 10)]
    served.run(*(sampled(served.tokens(n), count, scoring=Scoring()) for n, count in lengths))


def test_preempted_sequences_are_exact(served):
    served.restart(cache_tokens=70, batch_tokens=16)
    outcomes = served.run(*(sampled(served.tokens(n), 25) for n in (3, 11, 14, 6)))
    assert any(outcome.waits for outcome in outcomes)


def test_choices_compute_their_prompt_once(served):
    prompt = served.tokens(40)
    together = served.run(*(sampled(prompt, 6, seed) for seed in range(SLOTS + 2)))
    (later,) = served.run(sampled(prompt, 6, seed=99))
    assert [each.cached for each in (*together, later)] == [0] + [39] * (SLOTS + 2)


def test_continuations_compute_their_prompt_once(served):
    prompt, scoring = served.tokens(40), Scoring(start=40)
    jobs = [Job(prompt + served.tokens(n), 0, scoring=scoring) for n in (3, 1, 12, 5)]
    outcomes = served.run(*jobs[:3]) + served.run(jobs[3])
    assert [each.cached for each in outcomes] == [0, 39, 39, 39]


def test_a_chats_next_turn_reuses_the_prompt_though_its_end_was_rewritten(served):
    prompt = served.tokens(40)
    served.run(sampled(prompt, 5))
    (second,) = served.run(sampled(prompt := prompt[:-4] + served.tokens(20), 5))
    assert second.cached >= 40 - 8
    (third,) = served.run(sampled(prompt + second.ids + served.tokens(9), 5))
    assert third.cached == len(prompt) + 4


def test_each_beam_computes_only_its_last_token(served):
    beams = [served.tokens(20)]
    for step in range(5):
        jobs = [Job(ids, 0, scoring=Scoring(start=len(ids), next=3)) for ids in beams]
        outcomes = served.run(*jobs)
        assert not step or {each.cached for each in outcomes} == {len(beams[0]) - 1}
        pairs = zip(beams, outcomes, strict=True)
        beams = served.rng.sample([[*ids, t] for ids, each in pairs for t, _ in each.next], 3)


def test_sequences_that_branch_join_and_leave_at_random_are_exact(served):
    served.restart(
        cache_tokens=200, batch_tokens=24, snapshots=min(served.runner.capacity.snapshots, 5)
    )
    rng, driver, jobs, seen = served.rng, served.driver, {}, [served.tokens(30)]
    for seed in range(30):
        stem = rng.choice(seen[-4:])[:60]
        prompt = stem[: len(stem) - rng.choice([0, 0, 3, 11])] + served.tokens(
            rng.choice([0, 1, 9])
        )
        prompt = prompt or served.tokens(4)
        scoring = rng.choice([None, Scoring(start=rng.randint(1, len(prompt)), next=2)])
        job = sampled(prompt, rng.choice([1, 4, 12]), seed, scoring=scoring)
        jobs[key := driver.submit(job)] = job
        for _ in range(rng.randrange(6)):
            driver.scheduler.step()
        seen.append(prompt + driver.outcomes[key].ids)
        if rng.random() < 0.1:
            driver.scheduler.cancel(key)
            del jobs[key]
    driver.drain()
    for key, job in jobs.items():
        served.check(job, driver.outcomes[key])
    assert sum(bool(each.cached) for each in driver.outcomes.values()) > 10


@pytest.mark.parametrize("architecture", ["gemma3_text", "qwen3_5_text", "granitemoehybrid"])
@pytest.mark.parametrize("failing", [2, 11], ids=["in prefill", "decoding"])
def test_a_pass_that_runs_out_of_memory_leaves_no_wrong_state(
    serve, architecture, failing, monkeypatch
):
    (served := serve("transformers", architecture)).restart()
    forward, passes = CausalLM.forward, itertools.count()

    def fail_after_writing_the_cache(*arguments, **inputs):
        output = forward(*arguments, **inputs)
        if next(passes) == failing:
            torch.empty(2**58)
        return output

    monkeypatch.setattr(CausalLM, "forward", fail_after_writing_the_cache)
    stem = served.tokens(20)
    outcomes = served.run(*(sampled(stem + served.tokens(n), 12) for n in (0, 1, 5, 14)))
    assert next(passes) > failing and any(outcome.waits for outcome in outcomes)


@pytest.mark.parametrize("architecture", ["gemma3_text", "qwen3_5_text"])
def test_an_adapter_and_the_base_model_never_share_a_state(serve, architecture, tmp_path):
    import peft

    (served := serve("transformers", architecture)).restart()
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    tuned = Reference(served.reference.folder)
    tuned.model = peft.get_peft_model(tuned.model, config)
    tuned.model.save_pretrained(tmp_path)
    served.runner.loras.add("tuned", str(tmp_path))
    prompt = served.tokens(30)
    jobs = [sampled(prompt, 6, seed, lora=lora) for seed in (0, 1) for lora in ("", "tuned")]
    try:
        outcomes = served.driver.run(jobs)
    finally:
        served.runner.loras.remove("tuned")
    for job, outcome in zip(jobs, outcomes, strict=True):
        served.check(job, outcome, tuned if job.lora else None)
    assert [each.cached for each in outcomes] == [0, 0, 29, 29]


@pytest.mark.parametrize("architecture", ["gemma3_text", "qwen3_5_text", "mamba"])
def test_contrastive_search_takes_the_tokens_that_plain_passes_give(serve, architecture):
    (served := serve("transformers", architecture)).restart()
    ids, sampling = served.tokens(20), Sampling(temperature=0, penalty_alpha=0.6, top_k=3)
    (outcome,) = served.run(sampled(list(ids), 8, sampling=sampling))

    @torch.no_grad()
    def penalty(token):
        output = served.reference.model(torch.tensor([[*ids, token]]), output_hidden_states=True)
        states = output.hidden_states[-1][0]
        return float(torch.cosine_similarity(states[:-1], states[-1:]).max())

    for _ in range(8):
        odds = np.exp(served.reference.logprobs(ids)[-1])
        scores = {int(t): 0.4 * odds[t] - 0.6 * penalty(t) for t in odds.argsort()[-3:]}
        ids.append(max(scores, key=scores.get))
    assert outcome.ids == ids[20:]


def test_a_window_that_a_plain_pass_ignores_is_ignored(serve):
    served = serve("transformers", "moshi")
    served.run(*(sampled(served.tokens(n), 12) for n in (3, 20)))


@pytest.mark.parametrize("architecture", ["mistral", "gemma3_text", "llama4_text"])
def test_a_windowed_layer_attends_over_its_window_only(serve, architecture, monkeypatch):
    (served := serve("transformers", architecture)).restart()
    attend, lengths = torch.nn.functional.scaled_dot_product_attention, set()

    def record(query, key, *arguments, **options):
        lengths.add(key.shape[2])
        return attend(query, key, *arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", record)
    served.run(sampled(served.tokens(40), 2))
    assert min(lengths) == 8


def test_an_unknown_cache_runs_one_sequence_a_pass_and_the_log_says_so(serve, caplog):
    served = serve("transformers", "rwkv")
    assert "runs one sequence a pass" in caplog.text and "cache of the type" in caplog.text
    served.run(*(sampled(served.tokens(n), 5) for n in (3, 11)))


def test_a_model_that_fails_its_trial_batch_is_not_batched(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(KVBlock, "put_state", lambda block, *_: [t.zero_() for t in block.states])
    random_model("lfm2", vocab_size=1000).save_pretrained(tmp_path)
    runner = load_transformers(ReplicaSpec("a", str(tmp_path), {})).runner
    assert "other logits than a plain forward pass" in caplog.text
    served = Served(runner, Reference(tmp_path))
    served.run(*(sampled(served.tokens(n), 5) for n in (3, 11)))


@pytest.mark.parametrize("architecture", WINDOWED + RECURRENT)
def test_sequences_of_uneven_lengths_decode_in_one_pass(serve, architecture, monkeypatch):
    (served := serve("transformers", architecture)).restart()
    forward, rows = CausalLM.forward, []

    def record(model, ids, *arguments, **inputs):
        rows.append(len(ids))
        return forward(model, ids, *arguments, **inputs)

    monkeypatch.setattr(CausalLM, "forward", record)
    served.run(*(sampled(served.tokens(n), 10) for n in (16, 17, 19, 20)))
    assert rows[-7:-2] == [4] * 5


PACKED = ["llama", "mistral", "gemma3_text", "olmo3", "cohere2", "moshi"]


@pytest.mark.parametrize("architecture", [*PACKED, "gemma4_text", "llama4_text", "gpt_oss"])
def test_newcomers_are_prefilled_in_the_pass_that_decodes(serve, architecture):
    (served := serve("transformers", architecture)).restart()
    driver, passes = served.driver, []
    jobs = [sampled(served.tokens(n), 30, n, scoring=Scoring()) for n in (5, 7, 40, 90, 1)]
    keys = [driver.submit(job) for job in jobs[:2]]
    for _ in range(12):
        driver.scheduler.step()
    keys += map(driver.submit, jobs[2:])
    embedding = served.runner._model._call.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, given: passes.append(given[0].numel())):
        driver.scheduler.step()
    assert (sum(passes), len(passes) == 1) == (133, architecture in PACKED)
    driver.drain()
    for key, job in zip(keys, jobs, strict=True):
        served.check(job, driver.outcomes[key])


def test_a_model_that_fails_its_packed_trial_is_not_packed(tmp_path, monkeypatch):
    monkeypatch.setattr(PackedBatch, "_mask", lambda *_, **__: None)
    random_model("llama", vocab_size=1000).save_pretrained(tmp_path)
    runner = load_transformers(ReplicaSpec("a", str(tmp_path), {"batch_tokens": 60})).runner
    served = Served(runner, Reference(tmp_path))
    served.run(*(sampled(served.tokens(n), 5) for n in (3, 110, 40)))


def test_rejected_drafts_leave_no_trace_and_a_recurrent_model_refuses_them(served):
    spec = ReplicaSpec("a", "b", {"draft": "ngram"})
    if not served.runner.capacity.can_truncate:
        with pytest.raises(LoadError, match="recurrent"):
            load_speculator(None, spec, served.runner)
        return
    served.driver = Driver(served.runner, load_speculator(None, spec, served.runner))
    # So hot, even a model that would repeat itself goes against its drafts.
    few = Sampling(temperature=50, allowed_token_ids=(101, 102))
    jobs = [sampled(served.rng.choices([101, 102], k=n), 40, n, sampling=few) for n in (9, 30, 14)]
    for batch in (jobs[:1], jobs[1:]):
        assert all(0 < each.accepted < each.drafted for each in served.run(*batch))


@pytest.mark.parametrize("architecture", [*WINDOWED, *RECURRENT, "rwkv", "openai-gpt"])
def test_hidden_states_and_attentions_are_the_models_own_in_a_batch(serve, architecture):
    (served := serve("transformers", architecture)).restart(cache_tokens=90, batch_tokens=16)
    info = served.runner.info
    counts = [(shape or [0])[0] for shape in (info.hidden_shape, info.attention_shape)]
    hidden, attentions = (tuple(range(count)) for count in counts)
    asked = [TensorRequest(hidden_layers=hidden), TensorRequest(True, True, hidden, attentions)]
    jobs = [sampled(served.tokens(n), 15, tensors=x) for n, x in zip((9, 21), asked, strict=True)]
    _, *outcomes, _ = served.run(sampled(served.tokens(12), 25), *jobs, sampled([5], 20))
    assert hidden and bool(attentions) == (architecture not in ("mamba", "mamba2", "rwkv"))
    model = deepcopy(served.reference.model)
    model.set_attn_implementation("eager")
    for job, outcome in zip(jobs, outcomes, strict=True):
        ids = torch.tensor([job.prompt + outcome.ids[:-1]])
        with torch.no_grad():
            own = model(ids, output_hidden_states=True, output_attentions=bool(attentions))
        for name in ("hidden_states", "attentions")[: 1 + bool(job.tensors.attention_layers)]:
            expected, covered = torch.cat(own[name]).numpy(), set()
            for part in (each for each in outcome.tensors if each.name == name):
                rows = np.frombuffer(part.data, "<f4").reshape(part.shape)
                wanted = expected[..., part.start : part.end, : part.shape[-1]]
                np.testing.assert_allclose(rows, wanted, atol=1e-3)
                covered.update(range(part.start, part.end))
            assert covered == set(range(ids.shape[1]))
