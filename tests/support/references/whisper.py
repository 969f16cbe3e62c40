"""What transformers itself makes of a recording."""

from functools import cache

from tests.support.parts import WHISPER, cached, hub_model
from tests.support.references.answer_cache import recipe_digest, remembered


@cache
def _load(folder):
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    model = WhisperForConditionalGeneration.from_pretrained(folder, dtype="float32")
    return model.eval(), WhisperProcessor.from_pretrained(folder)


def _features(folder, samples):
    whole = {"truncation": False, "padding": "longest"} if len(samples) > 480_000 else {}
    extract = _load(folder)[1].feature_extractor
    return extract(samples, sampling_rate=16_000, return_tensors="pt", **whole).input_features


@remembered
def features(folder, samples):
    return _features(folder, samples)[0].numpy()


@remembered
def generated(folder, samples, prompt=None, **options):
    """Return the ids, the text and the segments of greedy `generate`."""
    model, processor = _load(folder)
    if prompt:
        options["prompt_ids"] = processor.get_prompt_ids(prompt, return_tensors="pt")
    output = model.generate(_features(folder, samples), return_segments=True, **options)
    ids = output["sequences"][0].tolist()
    segments = [
        (float(each["start"]), float(each["end"]), each["tokens"].tolist())
        for each in output["segments"][0]
    ]
    return ids, processor.decode(ids, skip_special_tokens=True).strip(), segments


@remembered
def forward_pass(folder, samples, seek, prompt, ids):
    """Return the logprobs of `ids` in the window at frame `seek`, and its no-speech probability."""
    import torch

    model, _ = _load(folder)
    window = _features(folder, samples)[..., seek : seek + 3000]
    window = torch.nn.functional.pad(window, (0, 3000 - window.shape[-1]))
    with torch.no_grad():
        logits = model(window, decoder_input_ids=torch.tensor([prompt + ids])).logits[0]
    rows, stated = logits.double().log_softmax(-1), model.generation_config
    silence = rows[prompt.index(stated.decoder_start_token_id), stated.no_timestamps_token_id - 1]
    values = [rows[at, token].item() for at, token in enumerate(ids, start=len(prompt) - 1)]
    return values, silence.exp().item()


def english_only():
    """A random model that differs from whisper-tiny as released ones do, and in its context."""

    def build(folder):
        import torch
        import transformers as hf

        source = hub_model(WHISPER)
        sizes = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "num_mel_bins": 128}
        sizes |= {"encoder_layers": 1, "decoder_layers": 2, "max_target_positions": 24}
        sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "init_std": 0.5}
        torch.manual_seed(0)
        model = hf.WhisperForConditionalGeneration(hf.AutoConfig.from_pretrained(source, **sizes))
        stated = hf.GenerationConfig.from_pretrained(source)
        stated.is_multilingual, stated.max_length = False, 24
        stated.forced_decoder_ids = [[1, stated.no_timestamps_token_id]]
        del stated.lang_to_id, stated.task_to_id
        model.generation_config = stated
        model.save_pretrained(folder)
        tokenizer = hf.AutoTokenizer.from_pretrained(source)
        hf.WhisperProcessor(hf.WhisperFeatureExtractor(128), tokenizer).save_pretrained(folder)

    return cached(f"whisper-english-{recipe_digest(build)}", build)
