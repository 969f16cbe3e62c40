"""Subclasses of the openai SDK's clients that pass their traffic to a `ChatRecorder`.

This is the only module that uses private parts of the SDK, which has no public hook on a parsed
reply or chunk. An httpx transport or event hook would be lost when the caller passes
`http_client=`. The two private methods lie below `create`, `parse`, `stream` and
`with_raw_response` alike, and are overridden in the class so that a copy from `with_options`
records too.
"""

from typing import Any

from openai import AsyncOpenAI, OpenAI

from tokenport.client.recording import ChatRecorder

_HOOKS = ("_prepare_options", "_process_response_data")


def sync_openai_class(model: str, recorder: ChatRecorder | None) -> type[OpenAI]:
    """Return a subclass of `OpenAI` whose chats go to the recorder, if there is one."""
    _check_hooks(recorder)

    class TokenportOpenAI(OpenAI):
        model_path = model

        def _prepare_options(self, options: Any) -> Any:
            return _add_fields(recorder, super()._prepare_options(options))

        def _process_response_data(self, *, data: Any, cast_to: Any, response: Any) -> Any:
            if recorder:
                recorder.record(data, response)
            return super()._process_response_data(data=data, cast_to=cast_to, response=response)

    return TokenportOpenAI


def async_openai_class(model: str, recorder: ChatRecorder | None) -> type[AsyncOpenAI]:
    """Return a subclass of `AsyncOpenAI` whose chats go to the recorder, if there is one."""
    _check_hooks(recorder)

    class TokenportAsyncOpenAI(AsyncOpenAI):
        model_path = model

        async def _prepare_options(self, options: Any) -> Any:
            return _add_fields(recorder, await super()._prepare_options(options))

        def _process_response_data(self, *, data: Any, cast_to: Any, response: Any) -> Any:
            if recorder:
                recorder.record(data, response)
            return super()._process_response_data(data=data, cast_to=cast_to, response=response)

    return TokenportAsyncOpenAI


def _check_hooks(recorder: ChatRecorder | None) -> None:
    if recorder and not all(hasattr(OpenAI, hook) for hook in _HOOKS):
        raise RuntimeError("This version of the openai package cannot be recorded.")


def _add_fields(recorder: ChatRecorder | None, options: Any) -> Any:
    if recorder and (options.method, options.url) == ("post", "/chat/completions"):
        given = options.extra_json or {}
        options.extra_json = {**given, **recorder.extra_fields({**options.json_data, **given})}
    return options
