"""Trial jobs that find out which fields a vLLM server honours, since no route tells its flags."""

from collections.abc import AsyncIterator, Callable

from msgspec.structs import replace

from tokenport_adapters.errors import EngineError, EngineUnavailable
from tokenport_adapters.protocol import Codec, Grammar, Job, Sampling, Step
from tokenport_adapters.remote.http import StatusError

Sample = Callable[[Job], AsyncIterator[Step]]

_PROMPT = "The capital of France is"
# Under --reasoning-parser, a grammar is held back while the prompt leaves the reasoning open.
_OPEN_REASONING = "<|channel|>analysis<|message|>[THINK]<seed:think><think>"
_GREEDY = Sampling(temperature=0)
_SPECULATIVE = "does not take {}, as under speculative decoding"


async def enforces_grammars(codec: Codec, sample: Sample) -> bool:
    """Return whether the server enforces a Lark grammar from the first token, after any prompt."""
    grammar = Grammar('start: "zq" it\nit: %json {"enum": [7]}', "")
    for prompt in (_PROMPT, _PROMPT + _OPEN_REASONING):
        job = Job(codec.encode(prompt), 1, sampling=_GREEDY, grammar=grammar, at_once=True)
        try:
            ids = await _ids(sample, job)
        except EngineUnavailable:
            raise
        except EngineError:
            return False
        if b"".join(map(codec.piece, ids)) not in (b"z", b"zq"):
            return False
    return True


async def missing_samplers(codec: Codec, sample: Sample, may_ignore: bool) -> dict[str, str]:
    """Return the sampling fields that speculative decoding has turned off, each with the reason.

    `may_ignore` says that the server could take such a field and do nothing with it.
    """
    plain = Job(codec.encode(_PROMPT), 1, sampling=_GREEDY, at_once=True)
    unlikely = codec.encode("zq")[-1]
    trials = {
        "logit_bias": replace(_GREEDY, logit_bias=((unlikely, 100.0),)),
        "min_p": Sampling(min_p=0.5),
        "min_tokens": replace(_GREEDY, min_tokens=1),
    }
    likeliest = await _ids(sample, plain) if may_ignore else ()
    missing = set()
    for name, sampling in trials.items():
        stops = likeliest if name == "min_tokens" else ()
        try:
            ids = await _ids(sample, replace(plain, sampling=sampling, stop_token_ids=stops))
        except StatusError as error:
            if error.is_engines_fault:
                raise
            missing.add(name)
        else:
            if may_ignore and name != "min_p" and ids == likeliest:
                # No single draw shows whether min_p acts, but vLLM drops it with the others.
                missing |= {name, "min_p"}
    return {name: _SPECULATIVE.format(name) for name in missing}


async def missing_outputs(codec: Codec, sample: Sample) -> dict[str, str]:
    """Return the outputs for trainers that the server does not give, each with the reason."""
    plain = Job(codec.encode(_PROMPT), 1, sampling=_GREEDY, at_once=True)
    trials = {
        "logprob_token_ids": (
            replace(plain, logprobs=0, chosen_ids=(codec.encode("zq")[-1],)),
            "lacks logprob_token_ids, as an old release does, or one under speculative decoding",
        ),
        "return_routed_experts": (
            replace(plain, experts_from=0),
            "gives no routed experts, which needs --enable-return-routed-experts",
        ),
    }
    missing = {}
    for name, (job, reason) in trials.items():
        try:
            await _ids(sample, job)
        except EngineUnavailable:
            raise
        except EngineError:
            missing[name] = reason
    return missing


async def _ids(sample: Sample, job: Job) -> tuple[int, ...]:
    return tuple([token async for step in sample(job) for token in step.ids])
