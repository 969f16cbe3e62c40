"""The `Experience` type, and its conversion from the gateway's replies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from importlib import import_module
from itertools import zip_longest
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tokenport.client import alternatives
from tokenport.client.tensor_arrays import TENSOR_NAMES, arrays_of

Json = dict[str, Any]

_NOT_IN_A_REQUEST = ("refusal", "annotations", "parsed")


@dataclass(frozen=True, eq=False, slots=True)
class Experience:
    """One prompt and response, with the token ids and logprobs that a trainer needs."""

    tokens: NDArray[np.int64]
    """The token ids of the prompt followed by those of the response."""
    prompt_length: int
    logprobs: NDArray[np.float32]
    """The logprob of each token after the prompt."""
    action_mask: NDArray[np.bool_]
    """For each token after the prompt, whether the model chose it."""
    prompt_text: str | None = None
    response_text: str | None = None
    finish_reason: str | None = None
    weight_version: str | None = None
    """None if several versions made the response."""
    model: str | None = None
    """The model's name as the request gave it, including any LoRA adapter."""
    message: Json | None = None
    """A chat's reply, with its token ids, to append to the messages for the next turn."""
    top_logprobs: NDArray[np.float32] | None = None
    """If alternatives were requested, a row of their logprobs for each token after the prompt."""
    top_token_ids: NDArray[np.int64] | None = None
    """Their ids. Where a row has no alternative, the id is -1 and the logprob -9999."""
    top_tokens: list[list[str]] | None = None
    """Their spellings, in place of the ids, from a reply without `return_tokens_as_token_ids`."""
    scores: NDArray[np.float32] | None = None
    logits: NDArray[np.float32] | None = None
    hidden_states: NDArray[np.float32] | None = None
    attentions: NDArray[np.float32] | None = None
    """The model's own tensors, where `output_scores` and the like asked for them."""

    def __setstate__(self, state: list[Any]) -> None:
        # A pickle from an earlier release lacks the last fields.
        for field, value in zip_longest(fields(self), state):
            object.__setattr__(self, field.name, value)

    def to_torch(self, device: Any = None) -> Self:
        """Return a copy with torch tensors in place of the arrays."""
        torch = import_module("torch")
        arrays = ("tokens", "logprobs", "action_mask", "top_logprobs", "top_token_ids")
        names = [name for name in (*arrays, *TENSOR_NAMES) if getattr(self, name) is not None]
        return replace(
            self, **{name: torch.as_tensor(getattr(self, name), device=device) for name in names}
        )


def convert_api_output_to_experience(reply: Any, top_logprobs: int = 0) -> list[Experience]:
    """Return an experience for each choice of a chat or completions reply.

    The reply is the SDK's object or plain JSON. The request must have had `return_token_ids` and
    `logprobs`, and must not have had `echo`. A reply of completions does not say how many
    alternatives were requested, so give that number as `top_logprobs` to keep them.
    """
    whole = _plain(reply)
    return [from_choice(choice, whole, top_logprobs) for choice in whole["choices"]]


def extract_logprobs(choice: Any) -> NDArray[np.float32]:
    """Return the logprobs of a choice's tokens, or an empty array if none were requested."""
    logprobs = _plain(choice).get("logprobs") or {}
    values = logprobs.get("token_logprobs")
    if values is None:
        values = [entry["logprob"] for entry in logprobs.get("content") or ()]
    return np.array(values, dtype=np.float32)


def from_choice(choice: Json, reply: Json, top_logprobs: int = 0) -> Experience:
    # The prompt is described in each choice of completions, and beside the choices of a chat.
    described = reply if choice.get("prompt_token_ids") is None else choice
    prompt, ids = described.get("prompt_token_ids"), choice.get("token_ids")
    if prompt is None or ids is None:
        raise ValueError("The reply has no token ids. Send return_token_ids: true (in extra_body).")
    if len(logprobs := extract_logprobs(choice)) != len(ids):
        problem = f"The reply has {len(logprobs)} logprobs for {len(ids)} sampled tokens"
        raise ValueError(f"{problem}. Ask for logprobs, and not for echo.")
    if message := choice.get("message"):
        message = {key: value for key, value in message.items() if key not in _NOT_IN_A_REQUEST}
    return Experience(
        tokens=np.array([*prompt, *ids], dtype=np.int64),
        prompt_length=len(prompt),
        logprobs=logprobs,
        action_mask=np.ones(len(ids), dtype=np.bool_),
        prompt_text=described.get("prompt_text"),
        response_text=(message.get("content") or "") if message else choice["text"],
        finish_reason=choice.get("finish_reason"),
        weight_version=None if choice.get("weight_versions") else choice.get("weight_version"),
        model=reply.get("model"),
        message=message,
        **alternatives.of_choice(choice, top_logprobs),
        **arrays_of(choice),
    )


def from_scores(scored: Json, top_logprobs: int) -> Experience:
    """Build an experience, without its texts, from a conversation scored by /v1/logprobs."""
    if 1 not in (mask := scored["mask"]):
        raise ValueError("The messages hold nothing that the assistant said.")
    start = mask.index(1)
    return Experience(
        tokens=np.array(scored["token_ids"], dtype=np.int64),
        prompt_length=start,
        logprobs=np.array(scored["logprobs"][start:], dtype=np.float32),
        action_mask=np.array(mask[start:], dtype=np.bool_),
        weight_version=scored["weight_version"],
        **(alternatives.of_scores(scored, start, top_logprobs) if top_logprobs else {}),
    )


def from_trajectory(trajectory: Json) -> Experience:
    """Build an experience, without its texts, from a trajectory that has tokens in its loss."""
    spans, versions = trajectory["spans"], trajectory["weight_versions"]
    start, models = spans[0]["start"], {span["model"] for span in spans}
    return Experience(
        tokens=np.array(trajectory["token_ids"], dtype=np.int64),
        prompt_length=start,
        logprobs=np.array(trajectory["logprobs"][start:], dtype=np.float32),
        action_mask=np.array(trajectory["loss_mask"][start:], dtype=np.bool_),
        finish_reason=trajectory["finish_reason"],
        weight_version=versions[0] if len(versions) == 1 else None,
        model=models.pop() if len(models) == 1 else None,
    )


def join_turns(turns: Sequence[Experience]) -> Experience:
    """Join turns into one experience. Each prompt must begin with the whole turn before it."""
    first, last = turns[0], turns[-1]
    logprobs = np.zeros(len(last.tokens), dtype=np.float32)
    mask = np.zeros(len(last.tokens), dtype=np.bool_)
    for number, turn in enumerate(turns, start=1):
        if not np.array_equal(turn.tokens, last.tokens[: len(turn.tokens)]):
            raise ValueError(
                f"The last turn's tokens do not begin with those of turn {number}. Were the "
                "history, the tools or the template's variables changed in between?"
            )
        span = slice(turn.prompt_length, len(turn.tokens))
        logprobs[span], mask[span] = turn.logprobs, True
    is_one_model = len({turn.model for turn in turns}) == 1
    is_one_version = len({turn.weight_version for turn in turns}) == 1
    return replace(
        last,
        prompt_length=first.prompt_length,
        logprobs=logprobs[first.prompt_length :],
        action_mask=mask[first.prompt_length :],
        prompt_text=first.prompt_text,
        weight_version=last.weight_version if is_one_version else None,
        model=last.model if is_one_model else None,
        top_logprobs=_join_rows(turns, "top_logprobs", alternatives.MINUS_INFINITY),
        top_token_ids=_join_rows(turns, "top_token_ids", alternatives.NO_TOKEN),
        # Their rows are those of one turn's sampled tokens.
        scores=None if turns[1:] else last.scores,
        logits=None if turns[1:] else last.logits,
    )


def _join_rows(turns: Sequence[Experience], name: str, filler: float) -> NDArray[Any] | None:
    """Join the turns' alternatives, with `filler` between turns and in those that have none."""
    given = [(turn, rows) for turn in turns if (rows := getattr(turn, name)) is not None]
    if not given:
        return None
    shape = len(turns[-1].tokens), max(rows.shape[1] for _, rows in given)
    joined = np.full(shape, filler, given[0][1].dtype)
    for turn, rows in given:
        joined[turn.prompt_length : len(turn.tokens), : rows.shape[1]] = rows
    return joined[turns[0].prompt_length :]


def plain_messages(messages: Sequence[Any]) -> list[Json]:
    return [_plain(message) for message in messages]


def _plain(value: Any) -> Json:
    if isinstance(value, Mapping):
        return dict(value)
    return dict(value.model_dump(exclude_unset=True, warnings=False))
