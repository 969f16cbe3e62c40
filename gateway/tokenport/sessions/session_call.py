"""One request within a session: what the session sets, recognises and records of it."""

from collections.abc import Callable

from msgspec.structs import replace

from tokenport.errors import over_limit
from tokenport.generation.inputs.conversations import Ending, KnownStart
from tokenport.generation.inputs.prompts import Prompt, check_size
from tokenport.generation.plan import Plan
from tokenport.models.model import Model
from tokenport.models.target import Target
from tokenport.params.sampling_fields import SamplingFields
from tokenport.sessions.recognition import ChatHistory, TextHistory
from tokenport.sessions.recorder import History, PlacedPrompt, SessionRecorder
from tokenport.sessions.records import NONE
from tokenport.sessions.session_log import SessionLog, unpack_ids
from tokenport.sessions.session_store import SessionStore
from tokenport.text.chat.renderer import ChatInput
from tokenport.text.tokenizer.base import Text


class SessionCall:
    def __init__(self, store: SessionStore, session: SessionLog) -> None:
        self._store, self._session = store, session
        self._histories: dict[str, History] = {}

    @property
    def last_replica(self) -> str | None:
        return next((each.replica for each in reversed(self._session.traces) if each.replica), None)

    def override(self, request: SamplingFields) -> None:
        """Put the session's sampling fields in place of the request's own."""
        if sampling := self._session.settings.sampling:
            own = SamplingFields.model_validate(sampling)
            for name in own.model_fields_set:
                setattr(request, name, getattr(own, name))

    def known_start(
        self, model: Model, chat: ChatInput, images: list[str], ending: Ending, param: str
    ) -> KnownStart | None:
        """Return the tokens up to the end of the latest reply that the session has recorded."""
        history = ChatHistory(self._session, ["chat", model.name], chat, images, ending == "open")
        if ending != "closed":
            self._histories[param] = history
        if history.known == NONE:
            return None
        trace = self._session.traces[history.known]
        prompt, turn = self._session.prompt_of(history.known), unpack_ids(trace.completion)
        is_continued = ending == "open" and history.index == len(chat.messages) - 1
        if is_continued and not model.text.end_of_turn_ids.isdisjoint(turn[-1:]):
            history.known = NONE
            return None
        for start, end, placeholder in reversed(trace.images):
            prompt[start:end] = [placeholder]
        return KnownStart(history.index, prompt, turn)

    def known_prompt(self, model: Model, text: str, param: str, add_special: bool) -> Prompt | None:
        """Return a text's prompt, if it begins with a recorded prompt and completion."""
        if model.decoder_start is not None or (add_special and model.tokenizer.suffix_ids):
            return None
        settings = ["text", model.name, add_special]
        history = TextHistory(self._session, settings, text, model.vocabulary)
        self._histories[param] = history
        if history.known == NONE:
            return None
        check_size(model, history.rest, param, must_fit=False)
        ids = self._session.prompt_of(history.known)
        ids += unpack_ids(self._session.traces[history.known].completion)
        return Prompt(ids + model.tokenizer.encode_following(Text(history.rest)).ids, param)

    def recorded(self, target: Target, plan: Plan, new_call_id: Callable[[], str] = str) -> Plan:
        """Return the plan with a recorder, or refuse it if the session has no room."""
        session, model = self._session, target.model
        # A prompt that was cut does not stand for its history.
        histories = {} if plan.fields.truncate_prompt_tokens else self._histories
        placed = [
            PlacedPrompt(session, model.name, prompt, histories.get(prompt.param))
            for prompt in plan.prompts
        ]
        prompts = [each for each in placed for _ in range(plan.fields.n)]
        added = sum(each.size for each in prompts)
        if (size := session.size + added) > (limit := model.limits.max_session_tokens):
            what = f"With this call, the session would hold {size} tokens or more"
            raise over_limit(what, "max_session_tokens", limit)
        self._store.check_room(added)
        recorder = SessionRecorder(self._store, session, target.name, prompts, new_call_id)
        return replace(plan, recorder=recorder)
