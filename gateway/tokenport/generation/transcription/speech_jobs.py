"""The jobs of one transcription: the detection of its language, and one for each window."""

from dataclasses import dataclass
from hashlib import blake2b

from msgspec.structs import replace

from tokenport.errors import ApiError, PromptTooLong, shorten
from tokenport.generation.inputs.prompts import encode
from tokenport.generation.transcription.spectrogram import Spectrogram
from tokenport.models.model import Model
from tokenport.text.languages import language_code
from tokenport.text.speech_settings import SpeechSettings
from tokenport.text.tokenizer.base import Text
from tokenport_adapters.protocol import Job, Sampling, Scoring


@dataclass(frozen=True, slots=True)
class SpeechJobs:
    """A transcription's validated settings, from which its jobs are made."""

    settings: SpeechSettings
    context_length: int
    sound: Spectrogram
    languages: list[str]
    """The languages that the recording may be in. With several, the model chooses."""
    context: list[int]
    """The ids of the caller's prompt."""
    with_segments: bool
    """Whether the reply needs times, and each window's probability of holding no speech."""
    temperature: float
    seed: int
    priority: int

    def admitted(self) -> Job:
        """Return the job that stands for the whole request in the queue and the key's limits."""
        return self.window(0, self.languages[0])

    def detection(self) -> Job:
        """Return the job whose one token is the likeliest language of the first window."""
        allowed = tuple(self.settings.language_ids[code] for code in self.languages)
        return Job(
            [self.settings.start_id],
            1,
            sampling=Sampling(temperature=0, allowed_token_ids=allowed),
            speech=self.sound.window(0),
            priority=self.priority,
        )

    def window(self, start: int, language: str) -> Job:
        """Return the job that transcribes the window from frame `start` on."""
        settings, prompt = self.settings, self.prompt(language)
        seed = blake2b(f"{self.seed}:{start}".encode(), digest_size=8).digest()
        job = Job(
            prompt,
            self.context_length - len(prompt),
            sampling=Sampling(
                temperature=self.temperature,
                suppress_tokens=settings.suppress_tokens,
                begin_suppress_tokens=settings.begin_suppress_tokens,
            ),
            speech=self.sound.window(start, settings.timestamps if self._is_timed else None),
            seed=int.from_bytes(seed, "little"),
            eos_ids=(settings.end_id,),
            logprobs=0,
            needs_ids=True,
            priority=self.priority,
        )
        if not self.with_segments:
            return job
        # Whisper tells of silence just after its start token, which may be the prompt's last.
        if (after := prompt.index(settings.start_id) + 1) == len(prompt):
            return replace(job, chosen_ids=(settings.no_speech_id,))
        return replace(job, scoring=Scoring(after, chosen=((settings.no_speech_id,),)))

    def prompt(self, language: str) -> list[int]:
        """Return the decoder's prompt, which is the same for every window."""
        settings = self.settings
        ids = [settings.previous_id, *self.context] if self.context else []
        ids.append(settings.start_id)
        if settings.transcribe_id is not None:
            ids += [settings.language_ids[language], settings.transcribe_id]
        return ids if self._is_timed else [*ids, settings.no_timestamps_id]

    @property
    def _is_timed(self) -> bool:
        # Only timestamps tell where the next window must start.
        return self.with_segments or self.sound.frames > self.sound.window_frames


def possible_languages(settings: SpeechSettings, named: list[str], param: str) -> list[str]:
    """Return the codes of the languages that a request names, or else those of the model."""
    known = list(settings.language_ids) or ["en"]
    for name in named:
        if language_code(name) not in known:
            problem = f"{param} has '{shorten(name)}', which this model does not know"
            raise ApiError(f"{problem}. It has: {', '.join(sorted(known))}.", param)
    codes = list(dict.fromkeys(map(language_code, named)))
    return codes or ([settings.language] if settings.language else known)


def context_ids(model: Model, prompt: str, keep: int | None) -> list[int]:
    """Return the ids of a caller's prompt, which Whisper reads as the text before the sound."""
    assert model.text.speech
    if not (text := prompt.strip()):
        return []
    ids = encode(model, Text(f" {text}"), "prompt", spans=False, must_fit=False).ids
    if (highest := max(ids)) >= model.text.speech.end_id:
        spelling = model.vocabulary.token_string(highest)
        raise ApiError(f"prompt holds the special token {spelling}; send only text.", "prompt")
    # Whisper was trained with at most half of its context for the prompt and the token before it.
    most = max(model.context_length // 2 - 1, 0)
    if keep:
        ids = ids[max(len(ids) - (most if keep == -1 else keep), 0) :]
    if len(ids) > most:
        message = (
            f"prompt has {len(ids)} tokens, but this model takes {most}. Send only its end, "
            "or set truncate_prompt_tokens to -1."
        )
        raise PromptTooLong(message, "prompt", len(ids), most)
    return ids
