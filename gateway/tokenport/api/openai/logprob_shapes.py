"""Writes logprobs in the shapes of OpenAI's completions and chat."""

from tokenport.api.common.logprob_format import TokenFormatter, json_logprob, own_and_chosen
from tokenport.api.openai import replies
from tokenport.text.tokenizer.vocabulary import token_id_string
from tokenport_adapters.protocol import Logprob


class LogprobFormatter(TokenFormatter):
    def by_spelling(self, count: int, token: int, entry: Logprob | None) -> dict[str, float] | None:
        """Return a position's top logprobs by token text, with the token's own among them."""
        if entry is None:
            return None
        own, result = self.token_string(token), {}
        for other, value in entry.chosen or entry.top[:count]:
            name = self.token_string(other)
            # Two ids can have the same bytes, and one must not overwrite the other.
            taken = name in result or (name == own and other != token)
            result[token_id_string(other) if taken else name] = json_logprob(value)
        result[own] = json_logprob(entry.value)
        return result

    def chat_token(self, token: int, entry: Logprob) -> replies.ChatToken:
        top = [
            replies.ChatAlternative(
                self.token_string(other), json_logprob(value), self.bytes_of(other)
            )
            for other, value in (own_and_chosen(token, entry) if entry.chosen else entry.top)
        ]
        return replies.ChatToken(
            self.token_string(token), json_logprob(entry.value), self.bytes_of(token), top
        )
