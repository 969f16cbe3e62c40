"""On real engines, a seed gives the same tokens and logprobs with each kind of draft as without."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.gateway import run_cli, serving
from tests.support.parts import GPT2, SMOL, cached, converted, copy_tokenizer, gguf
from tests.support.references.forward_pass import assert_close
from tests.support.references.weights import checkpoint, checkpoint_gguf, checkpoint_reference

pytestmark = pytest.mark.slow

SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.3, "logprobs_mode": "processed", "top_k": 3},
    {"temperature": 0.2, "top_p": 0.6, "logprobs_mode": "temperature"},
    {"temperature": 0.2, "repetition_penalty": 1.05, "presence_penalty": 0.1},
    {"temperature": 0.1, "structured_outputs": {"regex": "(ab|cd){60}"}},
]


def similar_checkpoint():
    """The tests' small model with a little noise, so that it drafts some tokens right."""

    def build(folder):
        import torch
        from transformers import AutoModelForCausalLM

        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_pretrained(checkpoint(0))
        for parameter in model.parameters():
            parameter.data += 0.005 * torch.randn_like(parameter)
        model.save_pretrained(folder)
        copy_tokenizer(SMOL, folder)

    return cached(f"{checkpoint(0).name}-noisy", build)


def requests():
    rng = random.Random(0)
    for seed in range(50):
        # With few tokens allowed, a random model repeats itself, and so lookup finds matches.
        few = [rng.randrange(100, 9000) for _ in range(4)]
        fields = SETTINGS[seed % len(SETTINGS)]
        allowed = {} if "structured_outputs" in fields else {"allowed_token_ids": few}
        yield {"prompt": rng.choices(few, k=30), "seed": seed, **allowed, **fields}


@pytest.mark.parametrize("engine", ["transformers", "llamacpp"])
def test_50_seeded_requests_give_the_same_with_each_draft(engine):
    as_source = converted if engine == "llamacpp" else str
    drafts = {"draft_model": str(as_source(similar_checkpoint()))}
    options = {"plain": {}, "ngram": {"draft": "ngram"}, "model": drafts}
    replica = {"engine": engine, "source": str(as_source(checkpoint(0)))}
    replicas = [{"name": name, "options": each, **replica} for name, each in options.items()]
    entry = {"source": str(checkpoint(0)), "context_length": 256, "replicas": replicas}
    with serving(config={"models": {"m": entry}}) as gateway, ThreadPoolExecutor(3) as threads:

        def run(name):
            shape = {"max_tokens": 24, "logprobs": 0, "return_token_ids": True}
            send = lambda fields: gateway.complete(model=f"m@{name}", **shape, **fields)  # noqa: E731
            return list(threads.map(send, requests()))

        plain = run("plain")
        for name in ("ngram", "model"):
            for expected, choice in zip(plain, drafted := run(name), strict=True):
                assert choice["token_ids"] == expected["token_ids"]
                assert_close(*(each["logprobs"]["token_logprobs"] for each in (choice, expected)))
            accepted = gateway.metric("draft_accepted_tokens_total", replica=name)
            assert 50 < accepted < gateway.metric("draft_tokens_total", replica=name)
            ids = next(requests())["prompt"] + drafted[0]["token_ids"]
            expected = checkpoint_reference(0).scores(ids)[-24:]
            assert_close(drafted[0]["logprobs"]["token_logprobs"], expected)
        assert not gateway.metric("draft_tokens_total", replica="plain")


def test_an_embedding_model_refuses_drafts():
    result = run_cli("serve", checkpoint_gguf(0), "--task=embed", "-o", "draft=ngram", "--port", 0)
    assert "need task: generate" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("draft", "cause"), [(lambda: gguf(GPT2), "another vocabulary"), (lambda: "no.gguf", "no.gguf")]
)
def test_a_draft_model_that_cannot_serve_stops_the_start(draft, cause):
    result = run_cli("serve", checkpoint_gguf(0), "-o", f"draft_model={draft()}", "--port", 0)
    last = result.stderr.splitlines()[-1]
    assert "draft_model" in last and cause in last
