"""Small random models in the place of SmolLM2 and GPT-2, for a machine that reaches no hub.

They have those models' architectures, and a vocabulary that is learnt from Python's own library.
"""

import sysconfig
from itertools import islice
from pathlib import Path

from tests.support.parts import RANDOM_GPT2, RANDOM_SMOL, cached

_SIZE, _FILES = 49152, 1500
_CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_TEMPLATE = (
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _tokenizer():
    from tokenizers import Tokenizer, decoders, models, trainers
    from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = Sequence([Digits(True), ByteLevel(add_prefix_space=False)])
    backend.decoder = decoders.ByteLevel()
    files = sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py"))
    own = islice((each for each in files if "site-packages" not in each.parts), _FILES)
    options = {"special_tokens": _CONTROLS, "initial_alphabet": ByteLevel.alphabet()}
    trainer = trainers.BpeTrainer(vocab_size=_SIZE, show_progress=False, **options)
    backend.train_from_iterator((each.read_text("latin-1") for each in own), trainer)
    assert backend.get_vocab_size() == _SIZE
    names = {"bos_token": _CONTROLS[1], "eos_token": _CONTROLS[2]}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_TEMPLATE, **names)


def _save(folder, architecture, tokenizer, **sizes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    sizes |= {"vocab_size": _SIZE, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **sizes))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def build_random_models():
    from transformers import PreTrainedTokenizerFast

    def smol(folder):
        sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
        _save(folder, "llama", _tokenizer(), max_position_embeddings=8192, **sizes)

    def gpt2(folder):
        tokenizer = PreTrainedTokenizerFast.from_pretrained(RANDOM_SMOL)
        _save(folder, "gpt2", tokenizer, n_embd=128, n_layer=2, n_head=2, n_ctx=1024)

    cached(RANDOM_SMOL, smol)
    cached(RANDOM_GPT2, gpt2)
