"""all-MiniLM-L6-v2 with prompts and random Dense layers, as sentence-transformers saves it."""

from functools import cache

import numpy as np

from tests.support.parts import MINILM, cached, hub_model
from tests.support.references.answer_cache import recipe_digest, remembered


@cache
def sentence_model(kind):
    """`narrow` has a default prompt and one layer. `deep` has two, and pools without the prompt."""

    def build(folder):
        import torch
        from sentence_transformers import SentenceTransformer
        from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling

        torch.manual_seed(0)
        encoder = SentenceTransformer(str(hub_model(MINILM)), device="cpu")[0]
        layers = [Pooling(384), Dense(384, 32), Normalize()]
        if kind == "deep":
            layers = [
                Pooling(384, include_prompt=False),
                Dense(384, 48, False, torch.nn.GELU(), use_residual=True),
                Normalize(),
                Dense(48, 48, activation_function=None, use_residual=True),
            ]
        SentenceTransformer(
            modules=[encoder, *layers],
            device="cpu",
            prompts={"query": "Find the answer to: ", "passage": "passage: "},
            default_prompt_name="query" if kind == "narrow" else None,
        ).save(str(folder), create_model_card=False)

    return cached(f"sentence-{kind}-{recipe_digest(build)}", build)


def encoded(kind, texts, **options):
    return _encoded(sentence_model(kind), texts, options)


@remembered
def _encoded(folder, texts, options):
    return np.asarray(_loaded(folder).encode(texts, **options))


@cache
def _loaded(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu")
