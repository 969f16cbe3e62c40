"""Multi-pass and encoder-decoder jobs on small models of other kinds, with few slots."""

import pytest
import torch
import transformers

from tests.support.engines.drive import Driver
from tests.support.references.forward_pass import Reference, assert_close
from tokenport_adapters.local.transformers.load import load
from tokenport_adapters.protocol import Job, Sampling
from tokenport_adapters.registry import ReplicaSpec

PROMPTS = [list(range(10, 10 + length)) for length in (3, 14, 9)]
CRAMPED = {"max_sequences": 2, "batch_tokens": 8}


def contrastive(model, tokens, count, alpha, top_k):
    """Return the tokens of contrastive search as Su and others define it, with no KV cache."""
    tokens = list(tokens)
    for _ in range(count):
        probabilities, candidates = (
            model(torch.tensor([tokens])).logits[0, -1].softmax(-1).topk(top_k)
        )
        rows = torch.tensor([[*tokens, each] for each in candidates.tolist()])
        states = model(rows, output_hidden_states=True).hidden_states[-1]
        similarity = torch.cosine_similarity(states[:, :-1], states[:, -1:], dim=-1).amax(1)
        tokens.append(int(candidates[((1 - alpha) * probabilities - alpha * similarity).argmax()]))
    return tokens[-count:]


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
@torch.no_grad()
def test_multi_pass_and_plain_jobs_share_fewer_slots_than_they_need(tiny_model, architecture):
    folder = tiny_model(architecture)
    driver, plain = Driver(load(ReplicaSpec("a", str(folder), CRAMPED)).runner), Reference(folder)
    greedy = {"temperature": 0}
    kinds = [
        Sampling(penalty_alpha=0.3, top_k=3, **greedy),
        Sampling(guidance_scale=3.0, **greedy),
        Sampling(**greedy),
    ]
    jobs = [Job(p, 5, sampling=kind, negative_prompt=(7, 8)) for p in PROMPTS for kind in kinds]
    abandoned = driver.submit(jobs[0])
    driver.scheduler.step()
    driver.scheduler.cancel(abandoned)
    outputs = iter(outcome.ids for outcome in driver.run(jobs))
    guidance = {"guidance_scale": 3.0, "negative_prompt_ids": torch.tensor([[7, 8]])}
    for prompt in PROMPTS:
        assert next(outputs) == contrastive(plain.model, prompt, 5, 0.3, 3)
        assert next(outputs) == plain.greedy(prompt, 5, **guidance)
        assert next(outputs) == plain.greedy(prompt, 5)


@torch.no_grad()
def test_an_encoder_decoder_model_with_absolute_positions_is_exact_in_a_batch(tmp_path):
    torch.manual_seed(0)
    sizes = {
        f"{side}_{name}": 2
        for side in ("encoder", "decoder")
        for name in ("layers", "attention_heads")
    }
    config = transformers.BartConfig(vocab_size=99, d_model=32, init_std=0.3, **sizes)
    (model := transformers.BartForConditionalGeneration(config).eval()).save_pretrained(tmp_path)
    runner = load(ReplicaSpec("a", str(tmp_path), CRAMPED)).runner
    start = runner.info.decoder_start
    jobs = [
        Job([start], 3 + 2 * at, encoder=tuple(prompt), logprobs=0, seed=at)
        for at, prompt in enumerate(PROMPTS * 2)
    ]
    for job, outcome in zip(jobs, Driver(runner).run(jobs), strict=True):
        labels = torch.tensor([outcome.ids])
        logprobs = model(torch.tensor([job.encoder]), labels=labels).logits[0].log_softmax(-1)
        assert_close(outcome.logprobs, logprobs[range(len(outcome.ids)), outcome.ids])


@torch.no_grad()
def test_t5s_caches_are_copied_only_when_its_batch_changes(tmp_path, monkeypatch):
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=99, decoder_start_token_id=0, **sizes)
    (model := transformers.T5ForConditionalGeneration(config).eval()).save_pretrained(tmp_path)
    driver = Driver(load(ReplicaSpec("a", str(tmp_path), {"max_sequences": 3})).runner)
    attend, used = torch.nn.functional.scaled_dot_product_attention, []

    def record(query, key, *arguments, **options):
        used.append(key)
        return attend(query, key, *arguments, **options)

    jobs = [
        Job([0], count, encoder=tuple(prompt), logprobs=0, seed=count)
        for prompt, count in zip(PROMPTS * 2, (20, 30, 25, 9, 70, 12), strict=True)
    ]
    keys = list(map(driver.submit, jobs))
    driver.scheduler.step()
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.functional, "scaled_dot_product_attention", record)
        for _ in range(10):
            driver.scheduler.step()
    # Each of two layers has one tensor of its own keys, and one of the encoder's.
    assert (len(used), len({each.untyped_storage().data_ptr() for each in used})) == (40, 4)
    driver.drain()
    for job, key in zip(jobs, keys, strict=True):
        ids = driver.outcomes[key].ids
        logits = model(torch.tensor([job.encoder]), labels=torch.tensor([ids])).logits[0]
        assert_close(driver.outcomes[key].logprobs, logits.log_softmax(-1)[range(len(ids)), ids])
