"""Multi-turn chats that become one experience."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from tokenport.client.asynchronous import AsyncClient
from tokenport.client.experience import Experience, Json, join_turns, plain_messages
from tokenport.client.synchronous import Client

C = TypeVar("C", Client, AsyncClient)
Said = str | Json | Sequence[Json]


class _BaseConversation(Generic[C]):
    """The state and logic that `Conversation` and `AsyncConversation` share."""

    def __init__(
        self,
        client: C,
        system: str | None = None,
        *,
        history: Sequence[Any] = (),
        user_role: str = "user",
        assistant_role: str = "assistant",
        system_role: str = "system",
        **sampling: Any,
    ) -> None:
        """Start a conversation.

        `user_role`, `assistant_role` and `system_role` are the speakers' names in `history`. The
        model sees `user`, `assistant` and `system`.
        """
        if user_role == assistant_role:
            raise ValueError("user_role and assistant_role must differ.")
        if system_role != "system" and system_role in (user_role, assistant_role):
            raise ValueError("system_role must differ from user_role and assistant_role.")
        self.system, self.history = system, plain_messages(history)
        self.turns: list[Experience] = []
        """The experience of each reply so far."""
        self._client: C = client
        self._sampling = sampling
        self._user_role, self._assistant_role = user_role, assistant_role
        self._system_role = system_role

    @property
    def messages(self) -> list[Json]:
        """The system instruction and the history, as the API takes them."""
        return self._for_api(self.history)

    def to_experience(self) -> Experience:
        """Join all turns into one experience, with their sampled logprobs and 0 between them."""
        if not self.turns:
            raise ValueError("The model has not said anything yet.")
        return join_turns(self.turns)

    def _for_api(self, history: list[Json]) -> list[Json]:
        roles = {
            self._system_role: "system",
            self._user_role: "user",
            self._assistant_role: "assistant",
        }
        opening = [] if self.system is None else [{"role": "system", "content": self.system}]
        return opening + [
            {**each, "role": roles.get(each["role"], each["role"])} for each in history
        ]

    def _request(self, said: Said, sampling: Json) -> tuple[list[Json], Json]:
        fields = self._sampling | sampling
        if fields.get("n", 1) != 1 or fields.get("num_return_sequences", 1) != 1:
            raise ValueError("A conversation has one reply a turn; make one for each rollout.")
        if fields.get("continue_final_message"):
            raise ValueError("A conversation takes whole turns; to go on with one, use chat().")
        if isinstance(said, str):
            return [*self.history, {"role": self._user_role, "content": said}], fields
        return self.history + plain_messages([said] if isinstance(said, dict) else said), fields

    def _commit_turn(self, history: list[Json], turn: Experience) -> Experience:
        """Store a turn once it has succeeded, so that a failed request changes nothing."""
        self.history = [*history, {**(turn.message or {}), "role": self._assistant_role}]
        self.turns.append(turn)
        return turn


class Conversation(_BaseConversation[Client]):
    """A multi-turn chat through a `Client`, which keeps each reply's exact token ids."""

    def send(self, said: Said, **sampling: Any) -> Experience:
        """Add the user's text, or whole messages such as tool results, and return the reply."""
        history, fields = self._request(said, sampling)
        return self._commit_turn(history, self._client.chat(self._for_api(history), **fields)[0])


class AsyncConversation(_BaseConversation[AsyncClient]):
    """A `Conversation` through an `AsyncClient`, whose `send` is awaited."""

    async def send(self, said: Said, **sampling: Any) -> Experience:
        history, fields = self._request(said, sampling)
        return self._commit_turn(
            history, (await self._client.chat(self._for_api(history), **fields))[0]
        )
