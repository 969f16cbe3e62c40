"""Whisper's spectrogram, timestamp rules and segments, each against transformers' own."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.parts import WHISPER, hub_model
from tests.support.references import whisper as reference
from tests.support.references.forward_pass import assert_close
from tokenport.generation.transcription.segments import count_settled, split_window
from tokenport.generation.transcription.spectrogram import Spectrogram
from tokenport.media.sound import InputSound
from tokenport.text.languages import LANGUAGE_NAMES
from tokenport.text.speech_settings import SpectrogramSettings
from tokenport_adapters.local.sampling.timestamps import apply_timestamp_rules
from tokenport_adapters.protocol import TimestampRules

END, ZERO, SIZE = 20, 25, 45


@pytest.mark.parametrize("length", [1, 12_345, 480_000, 480_159, 500_001])
def test_the_spectrogram_is_that_of_the_feature_extractor(length):
    samples = np.random.default_rng(0).normal(0, 0.1, length).astype("f4")
    samples[length // 2 : length // 2 + 1000] *= 1e-5
    settings = SpectrogramSettings(16_000, 80, 400, 160, 3000)
    sound = Spectrogram(InputSound(samples, 16_000, "file"), settings)
    expected = reference.features(hub_model(WHISPER), samples)
    assert sound.frames == expected.shape[1]
    for start in (0, sound.frames - 100):
        window = np.frombuffer(sound.window(start).features, "<f4").reshape(80, 3000)
        part = expected[:, start : start + 3000]
        assert_close(window, np.pad(part, ((0, 0), (0, 3000 - part.shape[1]))), 1e-4)


@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_the_timestamp_rules_ban_what_transformers_bans(kind):
    import torch
    from transformers import WhisperTimeStampLogitsProcessor

    stated = SimpleNamespace(
        no_timestamps_token_id=ZERO - 1, eos_token_id=END, max_initial_timestamp_index=3
    )
    processor, rng = WhisperTimeStampLogitsProcessor(stated, 1), np.random.default_rng(0)
    for _ in range(40):
        output = []
        while len(output) < 20 and END not in output:
            scores = rng.normal(0, 2, SIZE) - 2 * (np.arange(SIZE) >= END)
            expected = processor(torch.tensor([[0, *output]]), torch.tensor(scores[None]))[0]
            given = scores if kind == "numpy" else torch.from_numpy(scores)
            apply_timestamp_rules(given, TimestampRules(ZERO, 3), END, output)
            assert scores.tolist() == expected.tolist(), output
            output.append(int(scores.argmax()))


def test_a_window_is_cut_as_transformers_cuts_it_and_no_streamed_token_is_dropped():
    import torch
    from transformers import WhisperForConditionalGeneration as Whisper

    rng = random.Random(0)
    for _ in range(300):
        ids, frames = [], rng.choice([3000, 1001])
        for time in range(ZERO, ZERO + rng.randrange(1, 9)):
            ids += [time, *[7] * rng.randrange(2)]
        expected, step = Whisper._retrieve_segment(
            *(torch.tensor(ids), [None], torch.zeros(1), ZERO, [frames], 0.02, 0.01, 2, 0, 0),
            *(False, torch.zeros(1, 1)),
        )
        segments, advance = split_window(ids[:], ZERO, frames)
        # After a step of 0, transformers would decode the same window for ever.
        assert advance == (step or frames)
        assert [each.ids for each in segments] == [each["tokens"].tolist() for each in expected]
        times = [(float(each["start"]), float(each["end"])) for each in expected]
        assert_close([(each.start / 100, each.end / 100) for each in segments], times)
        kept = sum(len(each.ids) for each in segments)
        assert all(count_settled(ids[:end], ZERO) <= kept for end in range(len(ids) + 1))


def test_the_languages_have_the_names_that_transformers_gives_them():
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    assert LANGUAGE_NAMES == LANGUAGES
