"""Sends a value that many jobs have in common, such as a prompt or a `Sampling`, only once.

A request's sequences differ in little but their seeds. With a copy for each, 1,024 choices with a
large `logit_bias` or a video would take gigabytes, and stall both processes.
"""

from typing import Any

from msgspec.structs import replace

from tokenport_adapters.local.worker.ipc import Submit
from tokenport_adapters.protocol import Job

_BLANK = Job([], 0)
_FIELDS = (
    *("prompt", "sampling", "grammar", "encoder", "negative_prompt"),
    *("eos_ids", "stop_token_ids", "chosen_ids"),
)


class SharedFields:
    """One end's table of the values that have crossed the channel, by the sender's `id` of each.

    Both ends clear their tables at the same point among the commands.
    """

    def __init__(self) -> None:
        # In the sender, holding a value also keeps another from getting its id.
        self._values: dict[int, Any] = {}

    def __bool__(self) -> bool:
        return bool(self._values)

    def clear(self) -> None:
        self._values.clear()

    def pack(self, key: int, job: Job) -> Submit:
        """Return the command that submits the job, without the values that were sent before."""
        ids: dict[str, int] = {}

        def was_sent(name: str, value: object) -> bool:
            ids[name], is_known = id(value), id(value) in self._values
            self._values[id(value)] = value
            return is_known

        sent = [name for name in _FIELDS if (value := getattr(job, name)) and was_sent(name, value)]
        blanks = {name: getattr(_BLANK, name) for name in sent}
        if job.media:
            # Prompts can have one file at different places, so it is its data that they share.
            blanks["media"] = tuple(
                replace(each, data=b"") if was_sent(f"media {at}", each.data) else each
                for at, each in enumerate(job.media)
            )
        return Submit(key, replace(job, **blanks), ids)

    def unpack(self, command: Submit) -> Job:
        """Return the whole job, whose shared values are the very objects that others have."""
        job, ids, known = command.job, command.shared, self._values.setdefault
        values = {name: known(ids[name], getattr(job, name)) for name in _FIELDS if name in ids}
        if job.media:
            values["media"] = tuple(
                replace(each, data=known(ids[f"media {at}"], each.data))
                for at, each in enumerate(job.media)
            )
        return replace(job, **values)
