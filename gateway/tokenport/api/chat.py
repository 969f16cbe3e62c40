"""POST /v1/chat/completions"""

from collections.abc import Iterator
from typing import Any

from tokenport.api import replies
from tokenport.api.exchange import Exchange
from tokenport.api.inputs import chat_text
from tokenport.api.messages import conversation
from tokenport.api.requests import ChatRequest
from tokenport.api.respond import Responder
from tokenport.generation.limits import check_alternatives, check_sequences
from tokenport.generation.model import Model
from tokenport.generation.output import Delta
from tokenport.generation.prepare import Plan, prepare
from tokenport.generation.prompts import text_prompt


async def chat(exchange: Exchange, request: ChatRequest) -> None:
    """Write the next message of a conversation."""
    target = exchange.hold(request.model)
    plan = await exchange.prepare(target, lambda: _plan(target.model, request), request.candidates)
    lease = await exchange.admit(target, plan.jobs)
    await ChatResponder(target, request, plan, lease).send(exchange)


def _plan(model: Model, request: ChatRequest) -> Plan:
    check_alternatives(request.top_logprobs, model.limits, "top_logprobs")
    check_alternatives(request.prompt_logprobs, model.limits, "prompt_logprobs")
    check_sequences(request.candidates, model.limits, "n")
    text = chat_text(model, conversation(request.messages, request.chat_template_kwargs), request)
    must_fit = request.truncate_prompt_tokens is None
    prompt = text_prompt(
        model, text, "messages", request.add_special_tokens, offsets=False, must_fit=must_fit
    )
    wanted = request.wanted(request.top_logprobs if request.logprobs else None)
    return prepare(model, [prompt], request, wanted, model.context_length)


class ChatResponder(Responder):
    id_prefix = "chatcmpl"
    _prompt_described = False

    def choice(self, delta: Delta) -> replies.ChatChoice:
        choice = replies.ChatChoice(**self.shared_fields(delta))
        if self.request.stream:
            choice.delta = replies.ChatMessage(delta.text)
        else:
            choice.message = replies.ChatMessage(delta.text, "assistant", None)
        if self.plan.wanted.logprobs is not None:
            pairs = zip(delta.ids, delta.logprobs, strict=True)
            choice.logprobs = replies.ChatLogprobs(
                [self.speller.chat_token(*pair) for pair in pairs]
            )
        return choice

    def opening(self, delta: Delta) -> Iterator[replies.ChatCompletion]:
        # A chunk of its own: OpenAI's SDK counts the logprobs of a choice's first chunk twice.
        role = replies.ChatChoice(index=delta.index, delta=replies.ChatMessage("", "assistant"))
        yield self.envelope([role], None if self._prompt_described else delta)
        self._prompt_described = True

    def envelope(self, choices: list[Any], first: Delta | None = None) -> replies.ChatCompletion:
        return replies.ChatCompletion(
            object="chat.completion.chunk" if self.request.stream else "chat.completion",
            choices=choices,
            **self.header,
            **(self.prompt_fields(first) if first else {}),
        )
