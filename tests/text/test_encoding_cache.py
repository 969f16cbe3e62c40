"""The cache of tokenised pieces never changes an id."""

import json
import random
import tracemalloc
from contextlib import closing
from unittest.mock import Mock

import pytest
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers

from tests.support.parts import SMOL, T5, hub_model, llama_source
from tokenport.text.tokenizer.base import Text
from tokenport.text.tokenizer.control_tokens import ControlTokenEscaper, new_mark
from tokenport.text.tokenizer.encoding_cache import EncodingCache
from tokenport.text.tokenizer.gguf_tokenizer import GgufTokenizer
from tokenport.text.tokenizer.json_tokenizer import JsonTokenizer

WORDS = ["a", "river", " ", "  ", "\n", "\n\n", "1", "23", ".", "<", ">", "é", "\u0338", "漢", "🙂"]
AWKWARD = [
    AddedToken("<left>", lstrip=True, special=True),
    AddedToken("<right>", rstrip=True, special=True),
    AddedToken("<word>", single_word=True, special=True),
    AddedToken("<normal>", normalized=True, special=True),
    AddedToken("<in>", special=True),
    AddedToken("a<in>a", normalized=False),
    AddedToken("<in>>", special=True),
    AddedToken(".<le", normalized=False),
    AddedToken("ght>1", normalized=False),
]


def backend_of(model):
    return Tokenizer.from_file(str(hub_model(model, weights=False) / "tokenizer.json"))


def random_text(chance, controls):
    parts = (chance.choice(controls if chance.random() < 0.3 else WORDS) for _ in range(60))
    return "".join(parts)


def check_growing_texts(tokenizer, controls, reference):
    cache, chance = EncodingCache(tokenizer, piece_chars=8), random.Random(0)
    escaper = ControlTokenEscaper(tokenizer.vocabulary)
    for _ in range(40):
        string = random_text(chance, controls)
        for end in [*sorted(chance.sample(range(len(string)), 3)), None]:
            assert cache.encode(Text(string[:end]), "") == reference(string[:end]), string[:end]
        # A user has typed a control token in the middle of this one.
        typed = escaper.escape(controls[0], mark := new_mark())
        text = escaper.unescape(f"{string} {typed} {string}", mark)
        if isinstance(tokenizer, GgufTokenizer) or len(controls) < 4:
            assert cache.encode(text, "") == tokenizer.encode(text).ids, text


@pytest.mark.parametrize("variant", ["plain", "awkward", "nfc", "first", "always", "prepend"])
def test_ids_are_those_of_the_tokenizers_library(variant):
    is_bytes = variant in ("plain", "awkward", "nfc")
    backend, controls = backend_of(SMOL if is_bytes else T5), ["<|im_start|>", "<|im_end|>"]
    if variant != "plain":
        backend.add_tokens(AWKWARD)
        controls = [each.content for each in AWKWARD]
    if variant == "nfc":
        backend.normalizer = normalizers.NFC()
    elif variant == "prepend":
        backend.normalizer = normalizers.Sequence([normalizers.Strip(), normalizers.Prepend("▁")])
    elif not is_bytes:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=variant)
    tokenizer = JsonTokenizer(backend.to_str(), {})
    check_growing_texts(
        tokenizer, controls, lambda text: backend.encode(text, add_special_tokens=False).ids
    )


@pytest.mark.parametrize("name", ["llama-spm", "phi-3", "qwen2"])
def test_ids_are_those_of_llama_cpp(name):
    with closing(GgufTokenizer(llama_source() / "models" / f"ggml-vocab-{name}.gguf")) as each:
        controls = sorted(each.vocabulary.control_named.keys() - {"<unk>"})[:8]
        check_growing_texts(each, controls, lambda text: each.encode(Text(text)).ids)


@pytest.fixture(scope="module")
def smol():
    return JsonTokenizer(backend_of(SMOL).to_str(), {})


def chat(turns, topic=0):
    lines = (json.dumps([topic, turn, "a river " * 100]) for turn in range(turns))
    return Text("".join(f"<|im_start|>{line}<|im_end|>\n" for line in lines))


def test_a_next_turn_tokenises_only_its_end_unless_the_salt_differs(smol):
    watched = Mock(wraps=smol, vocabulary=smol.vocabulary)
    cache = EncodingCache(watched)

    def characters(text, salt):
        watched.encode.reset_mock()
        assert cache.encode(text, salt) == smol.encode(text).ids
        return sum(len(call.args[0].string) for call in watched.encode.call_args_list)

    assert characters(chat(100), "") > 80_000
    assert characters(chat(101), "") < 4000
    assert characters(chat(101), "other") > 80_000


def test_the_cache_keeps_within_its_size(smol):
    cache = EncodingCache(smol, most_bytes=200_000)
    cache.encode(chat(9), "")
    tracemalloc.start()
    for topic in range(30):
        cache.encode(chat(30, topic), "")
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 100_000 < held < 250_000
