"""How every route writes a token and a logprob in JSON."""

from functools import partial

from tokenport.api.common.replies import PromptLogprobs, RankedLogprob
from tokenport.api.http.json_writer import lazy_list
from tokenport.text.tokenizer.vocabulary import Vocabulary, token_id_string
from tokenport_adapters.protocol import Alternatives, Logprob

_MINUS_INFINITY = float("-inf")


def json_logprob(logprob: float) -> float:
    """Return the logprob, with OpenAI's number in place of minus infinity, which JSON lacks."""
    return -9999.0 if logprob == _MINUS_INFINITY else logprob


def json_value_of(entry: Logprob | None) -> float | None:
    return json_logprob(entry.value) if entry else None


def own_and_chosen(token: int, entry: Logprob) -> Alternatives:
    """Return what vLLM lists under logprob_token_ids: the sampled token, and then those."""
    return list(({token: entry.value} | dict(entry.chosen)).items())


class TokenFormatter:
    """Gives a token's text, or `token_id:N` if the request asks for that, and its bytes."""

    def __init__(self, vocabulary: Vocabulary, as_ids: bool) -> None:
        self.token_string = token_id_string if as_ids else vocabulary.token_string
        self.bytes_of = vocabulary.byte_values

    def prompt_logprobs(self, ids: list[int], scores: list[Logprob], count: int) -> PromptLogprobs:
        return lazy_list(partial(self._ranked, count), ids, [None, *scores])

    def _ranked(
        self, count: int, token: int, entry: Logprob | None
    ) -> dict[str, RankedLogprob] | None:
        if entry is None:
            return None
        ranked = [(token, entry.value, entry.rank)]
        ranked += [
            (other, value, rank)
            for rank, (other, value) in enumerate(entry.top[:count], start=1)
            if other != token
        ]
        return {
            str(other): RankedLogprob(json_logprob(value), rank, self.token_string(other))
            for other, value, rank in ranked
        }
