"""A request in the form that every API dialect shares: its jobs, and what its reply needs."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Protocol

from msgspec import Struct

from tokenport.generation.abort import AbortHandle
from tokenport.generation.beam.strategy import BeamSearchParams
from tokenport.generation.delta import Delta
from tokenport.generation.inputs.prompts import Prompt
from tokenport.generation.merge import Batches
from tokenport.params.sampling_fields import GenerationFields
from tokenport.routing.lease import Lease
from tokenport.text.grammar.checker import GrammarChecker
from tokenport.text.grammar.output_schemas import OutputSchema
from tokenport.text.parsers.reply_parser import ReplyFormat
from tokenport_adapters.protocol import Grammar, Job, Scoring


class PlanFields(Struct, frozen=True):
    """The request's fields that still matter once it has its jobs.

    A stream keeps these, and lets go of the request with all its messages.
    """

    n: int
    candidates: int
    keeps_the_best: bool
    stops: list[str]
    stop_in_reasoning: bool
    include_stop_str_in_output: bool
    skip_special_tokens: bool
    max_time: float | None
    renormalize_logits: bool
    temperature: float
    top_p: float
    truncate_prompt_tokens: int | None

    @classmethod
    def of(cls, fields: GenerationFields) -> "PlanFields":
        return cls(*attrgetter(*cls.__struct_fields__)(fields))


class OutputOptions(Struct, frozen=True):
    """What a route needs of the output, beside its text."""

    logprobs: int | None = None
    """The number of alternatives for each sampled token, or None for no logprobs."""
    prompt_logprobs: int | None = None
    score_from: int = 1
    prompt_text: bool = False
    echo: bool = False
    ranks: bool = False
    ids: bool = False
    stream: bool = False
    abortable: bool = False
    grammar: Grammar | None = None
    schemas: Sequence[OutputSchema] = ()
    """The JSON schemas that the grammar was made from."""
    lora: str = ""
    is_recorded: bool = False
    """Whether ids and logprobs are needed, even if the reply has none."""
    chosen_ids: tuple[int, ...] = ()
    """The ids whose logprobs are wanted at each sampled position."""
    prompt_chosen_ids: tuple[tuple[int, ...], ...] = ()
    masks: bool = False
    experts_from: int | None = None
    reply: ReplyFormat | None = None
    """The parts that a chat reply may have, if it can hold reasoning or tool calls."""

    def stops_answer_only(self, fields: GenerationFields | PlanFields) -> bool:
        """Return whether stop strings are looked for in the parsed answer, not in all the text."""
        may_think = self.reply and self.reply.reasoning
        return bool(may_think and fields.stops and not fields.stop_in_reasoning)

    @property
    def scoring(self) -> Scoring | None:
        if self.prompt_logprobs is None:
            return None
        chosen = self.prompt_chosen_ids
        return Scoring(self.score_from, self.prompt_logprobs, ranks=self.ranks, chosen=chosen)


class Recorder(Protocol):
    """Keeps a plan's choices, each before the client gets its end."""

    async def record(self, choices: list[Delta], lease: Lease) -> None: ...

    def watch(self, batches: Batches[Delta], lease: Lease) -> Batches[Delta]:
        """Pass a stream on, and record it."""


class Plan(Struct, frozen=True):
    """A validated request, ready to be admitted and run."""

    prompts: list[Prompt]
    jobs: list[Job]
    """The jobs of each prompt in turn, `fields.candidates` for each."""
    fields: PlanFields
    output: OutputOptions
    aborts: Sequence[AbortHandle] = ()
    """An abort handle for each job, or none if the request cannot be aborted."""
    beam_search: BeamSearchParams | None = None
    beam_jobs: list[Job] | None = None
    """A job for each beam of a beam search, with all that it is sure to ask of an engine."""
    recorder: Recorder | None = None
    checker: GrammarChecker | None = None
    """What checks the finished outputs, if their schemas ask for more than the grammar holds."""

    @property
    def jobs_to_admit(self) -> list[Job]:
        return self.beam_jobs or self.jobs

    def prompt_of(self, job_index: int) -> Prompt:
        return self.prompts[job_index // self.fields.candidates]
