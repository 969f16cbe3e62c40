"""Small random models of the real architectures that take images, sound or video."""

import torch
import transformers as tf

from tests.support.parts import SMOL, VIDEO_VLM, hub_model

_TEXT = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 1024}
_TEXT |= {"initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
_SIGLIP = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_SIGLIP |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 4}
_QWEN_VISION = {"depth": 2, "num_heads": 2, "hidden_size": 32, "intermediate_size": 32}
_QWEN_VISION |= {"out_hidden_size": 64, "initializer_range": 0.2}
_QWEN3_VISION = {**_QWEN_VISION, "num_position_embeddings": 16}
_DEEP_STACK = {**_QWEN3_VISION, "deepstack_visual_indexes": [0]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_QWEN = {
    "qwen2_vl": ("Qwen2VL", {}, {"depth": 2, "num_heads": 2, "embed_dim": 32, "hidden_size": 64}),
    "qwen2_5_vl": ("Qwen2_5_VL", {}, {**_QWEN_VISION, "fullatt_block_indexes": [1]}),
    "qwen3_vl": ("Qwen3VL", {"head_dim": 32}, _DEEP_STACK),
    "qwen3_vl_moe": ("Qwen3VL", {"head_dim": 32, **_EXPERTS}, _DEEP_STACK),
    "qwen3_5": ("Qwen3VL", {"head_dim": 32, **_HYBRID}, _QWEN3_VISION),
}
_QWEN_TOKENS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
_QWEN_TOKENS |= {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}


def _template(start, end, answerer, **written):
    """A chat template that writes each kind of part as the family's own does."""
    parts = "".join(f"{{% elif p.type == '{kind}' %}}{text}" for kind, text in written.items())
    role = f"{{{{ '{answerer}' if m.role == 'assistant' else m.role }}}}"
    return (
        f"{{% for m in messages %}}{start}{role}{{{{ '\n' }}}}"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        f"{{% if p.type == 'text' %}}{{{{ p.text }}}}{parts}{{% endif %}}"
        f"{{% endfor %}}{{% endif %}}{end}{{{{ '\n' }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{start}{answerer}{{{{ '\n' }}}}{{% endif %}}"
    )


def _qwen_tokenizer(*special):
    tokenizer = tf.Qwen2Tokenizer.from_pretrained(hub_model(SMOL), chat_template=None)
    tokenizer.add_tokens(list(special), special_tokens=True)
    return tokenizer


def _qwen_vl(name):
    family, text, vision = _QWEN[name]
    tokenizer, is_third = _qwen_tokenizer(*_QWEN_TOKENS.values()), family == "Qwen3VL"
    written = {x: f"<|vision_start|>{_QWEN_TOKENS[x]}<|vision_end|>" for x in ("image", "video")}
    sizes = {"size": {"shortest_edge": 64 * 64, "longest_edge": 2**18}}
    sizes |= {"patch_size": 16 if is_third else 14}
    processor = getattr(tf, f"{family}Processor")(
        tf.Qwen2VLImageProcessor(**sizes),
        tokenizer,
        (tf.Qwen3VLVideoProcessor if is_third else tf.Qwen2VLVideoProcessor)(**sizes),
        chat_template=_template("<|im_start|>", "<|im_end|>", "assistant", **written),
    )
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
    rope |= {"partial_rotary_factor": 1.0} if name == "qwen3_5" else {}
    text = {**_TEXT, **text, "vocab_size": len(tokenizer), "rope_parameters": rope}
    ids = {f"{x}_token_id": tokenizer.convert_tokens_to_ids(y) for x, y in _QWEN_TOKENS.items()}
    return processor, {"text_config": text, "vision_config": vision, **ids}


def _gemma3(_):
    """Its window is shorter than an image, and as in the real one, line breaks merge."""
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    named |= {"image_token": "<image_soft_token>"}
    pieces = ["<pad>", "<bos>", "<end_of_turn>", "<unk>", "<mask>", "▁", "\n", "\n\n", "\n\n\n"]
    pieces += [*map(chr, range(33, 127)), *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = tf.GemmaTokenizer(
        {piece: token for token, piece in enumerate(pieces)},
        [("\n", "\n"), ("\n\n", "\n")],
        eos_token="<end_of_turn>",
        extra_special_tokens=named,
    )
    tokenizer.add_tokens(["<start_of_turn>"], special_tokens=True)
    turns = _template("<start_of_turn>", "<end_of_turn>", "model", image="<start_of_image>")
    images = tf.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    processor = tf.Gemma3Processor(images, tokenizer, "{{ bos_token }}" + turns, 16)
    text = {**_TEXT, "vocab_size": len(tokenizer), "head_dim": 32, "sliding_window": 8}
    text |= {"layer_types": ["sliding_attention", "full_attention"]}
    ids = {f"{x}_index": tokenizer.convert_tokens_to_ids(y) for x, y in named.items()}
    settings = {"mm_tokens_per_image": 16, "tie_word_embeddings": False, **ids}
    return processor, {"text_config": text, "vision_config": _SIGLIP, **settings}


def _qwen2_audio(_):
    tokenizer = _qwen_tokenizer("<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>")
    processor = tf.Qwen2AudioProcessor(tf.WhisperFeatureExtractor(), tokenizer)
    audio = {"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2}
    audio |= {"encoder_ffn_dim": 32, "num_mel_bins": 80, "initializer_range": 0.2}
    text = {**_TEXT, "model_type": "qwen2", "vocab_size": len(tokenizer)}
    index = tokenizer.convert_tokens_to_ids("<|AUDIO|>")
    return processor, {"text_config": text, "audio_config": audio, "audio_token_index": index}


def _smolvlm(_):
    """It has the real SmolVLM2's tokenizer, template and choice of frames."""
    processor = tf.AutoProcessor.from_pretrained(hub_model(VIDEO_VLM), image_seq_len=4)
    for each in (processor.image_processor, processor.video_processor):
        each.max_image_size = {"longest_edge": 32}
    processor.image_processor.size = {"longest_edge": 64}
    text = {**_TEXT, "model_type": "llama", "vocab_size": len(processor.tokenizer)}
    settings = {"scale_factor": 4, "image_token_id": processor.image_token_id, "pad_token_id": 2}
    return processor, {"text_config": text, "vision_config": _SIGLIP, **settings}


def save_random_model(name, folder):
    recipes = {"gemma3": _gemma3, "qwen2_audio": _qwen2_audio, "smolvlm": _smolvlm}
    processor, settings = recipes.get(name, _qwen_vl)(name)
    torch.manual_seed(0)
    config = tf.AutoConfig.for_model(name, **settings)
    model = tf.AutoModelForMultimodalLM.from_config(config, dtype="float32")
    for key, parameter in model.named_parameters():
        # Some projectors start at or near zero, and would then hide what the media are.
        if parameter.ndim > 1 and any(x in key for x in ("projector", "connector", "merger")):
            parameter.data.normal_(std=0.2)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
