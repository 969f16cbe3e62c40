"""The perplexity of texts of any length, by the windows of lm-eval's `loglikelihood_rolling`."""

import math
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from tokenport.client.alternatives import MINUS_INFINITY
from tokenport.client.experience import Json
from tokenport.client.gateway_calls import Call, GatewayCalls
from tokenport.client.long_text import tokenize_long

OnProgress = Callable[[int, int], object]
_SPACES = re.compile(r"\s+")


@dataclass(frozen=True, slots=True)
class Perplexity:
    """The log-likelihood of some texts, and the figures that follow from it."""

    sum_logprob: float
    tokens: int
    words: int
    """The parts between runs of whitespace. As in lm-eval, an empty one at either end counts."""
    bytes: int
    window: int
    stride: int
    weight_version: str
    replicas: tuple[str, ...]

    @property
    def perplexity(self) -> float:
        return self._per(self.tokens)

    @property
    def word_perplexity(self) -> float:
        return self._per(self.words)

    @property
    def byte_perplexity(self) -> float:
        return self._per(self.bytes)

    @property
    def bits_per_byte(self) -> float:
        return -self.sum_logprob / self.bytes / math.log(2)

    def _per(self, count: int) -> float:
        try:
            return math.exp(-self.sum_logprob / count)
        except OverflowError:
            # A language without spaces has very long words.
            return math.inf


@dataclass(frozen=True, slots=True)
class RollingScorer:
    """Scores each token of some texts once, in windows that all use one version of the weights."""

    calls: GatewayCalls
    window: int | None
    stride: int | None
    batch_size: int
    add_special_tokens: bool
    on_progress: OnProgress | None

    def perplexity(self, given: str | Sequence[str]) -> Call[Perplexity]:
        texts = [given] if isinstance(given, str) else list(given)
        if not (texts and all(isinstance(text, str) and text for text in texts)):
            raise ValueError("Perplexity needs a text or a list of texts, and none may be empty.")
        size = sum(len(text.encode()) for text in texts)
        sample = yield self.calls.post("/tokenize", {"prompt": "a"})
        context = sample["max_model_len"]
        window, stride = self._sizes(context)
        # An empty prompt stands for the BOS token or else the end token, which is lm-eval's choice.
        (empty,) = yield from self._score({"prompt": "", "add_special_tokens": False})
        (opener,), version = empty["token_ids"], empty["weight_version"]
        sequences = []
        for text in texts:
            sequences.append((yield from self._sequence(text, opener, sample["tokens"])))
        if not (tokens := sum(len(ids) - 1 for ids in sequences)):
            raise ValueError("The text has no tokens.")
        windows = (each for ids in sequences for each in _windows(ids, window, stride))
        total, replicas = yield from self._sum(windows, tokens, context, version)
        words = sum(1 + sum(1 for _ in _SPACES.finditer(text)) for text in texts)
        return Perplexity(total, tokens, words, size, window, stride, version, replicas)

    def _sizes(self, context: int) -> tuple[int, int]:
        window = context - 1 if self.window is None else self.window
        stride = window if self.stride is None else self.stride
        if not 1 <= window <= context:
            raise ValueError(f"window is {window}, but must be from 1 to the context of {context}.")
        if not 1 <= stride <= window:
            raise ValueError(f"stride is {stride}, but must be from 1 to the window of {window}.")
        if self.batch_size < 1:
            raise ValueError(f"batch_size is {self.batch_size}, but must be at least 1.")
        return window, stride

    def _sequence(self, text: str, opener: int, sample: list[int]) -> Call["array[int]"]:
        """Return the opener and then the ids to score. `sample` is "a" with its special tokens."""
        ids = yield from tokenize_long(text, self._tokenize)
        if self.add_special_tokens and opener not in ids[:1]:
            plain = yield from self._tokenize("a")
            at = sample.index(plain[0])
            ids = array("i", sample[:at]) + ids + array("i", sample[at + len(plain) :])
        ids.insert(0, opener)
        return ids

    def _sum(
        self, windows: Iterator[tuple[list[int], int]], tokens: int, context: int, version: str
    ) -> Call[tuple[float, tuple[str, ...]]]:
        total, done, replicas = 0.0, 0, set()
        report = self.on_progress or (lambda *_: None)
        report(done, tokens)
        while batch := list(islice(windows, self.batch_size)):
            fields = {
                "prompt": [ids[:context] for ids, _ in batch],
                "start": [start for _, start in batch],
                "weight_version": version,
            }
            if any(len(ids) > context for ids, _ in batch):
                # The last token has no room in the context, so it is looked up among all next ones.
                fields["next"] = -1
            for (ids, start), scored in zip(batch, (yield from self._score(fields)), strict=True):
                values = scored["logprobs"][start:]
                if len(ids) > context:
                    by_id = {each["id"]: each["logprob"] for each in scored["next"]}
                    values.append(by_id[ids[-1]])
                total += -math.inf if MINUS_INFINITY in values else math.fsum(values)
                done += len(values)
                replicas.add(scored["replica"])
            report(done, tokens)
        return total, tuple(sorted(replicas))

    def _tokenize(self, text: str) -> Call[list[int]]:
        reply = yield self.calls.post("/tokenize", {"prompt": text, "add_special_tokens": False})
        return list(reply["tokens"])

    def _score(self, fields: Json) -> Call[list[Json]]:
        return list((yield self.calls.post("/v1/logprobs", fields))["data"])


def _windows(ids: "array[int]", window: int, stride: int) -> Iterator[tuple[list[int], int]]:
    """Yield each window's ids, and the position of the first that it scores.

    The model reads `window` ids and predicts one more. The last window reaches back to be full.
    """
    done = 1
    while done < len(ids):
        end = min(done + (window if done == 1 else stride), len(ids))
        begin = max(end - window - 1, 0)
        yield ids[begin:end].tolist(), done - begin
        done = end
