"""The table of request fields against engines. Run this module to print its page."""

from tokenport.api.logprobs.requests import LogprobsRequest
from tokenport.api.openai.requests import ChatRequest, CompletionRequest
from tokenport_adapters.capabilities import CAPABILITIES
from tokenport_adapters.registry import BUILT_IN, find_adapter

_LABELS = {
    "prompt_logprobs": "`prompt_logprobs`, `echo` with `logprobs`, `/v1/logprobs`",
    "prompt_logprobs+temperature": "`temperature` in `/v1/logprobs`",
    "top_logprobs": "`top_logprobs`, `logprobs` above 0",
    "return_token_ids": "`return_token_ids`, `skip_special_tokens: false`",
    "structured_outputs": "`structured_outputs`, `response_format`, required or strict tools",
    "resume+grammar": "The same, under a grammar (`resume+grammar`)",
    "logprob_token_ids": "`logprob_token_ids`, `token_ids_logprob`",
    "prompt_logprob_token_ids": "`prompt_logprob_token_ids`, `logprob_token_ids` in `/v1/logprobs`",
    "image_url": "`image_url`, `image_data`",
    "input_audio": "`input_audio`, `audio_url`, `audio_data`",
    "video_url": "`video_url`, `video_data`",
    "lora": "A LoRA adapter (`model: name:lora`)",
    "encoder_decoder": "An encoder-decoder model",
    "next": "`next`, and so [beam search](decoding.md#beams)",
    "embeddings": "`/v1/embeddings`",
    "transcriptions": "`/v1/audio/transcriptions`",
    "pooling": "A model's `pooling`, where its own files say otherwise or nothing",
    "dense": "Any [Dense layers](embeddings.md#dense-layers) (`dense`)",
    "include_prompt": "A [prompt](embeddings.md#prompts) that the pooling leaves out",
    "resume": "[Taking over a stream](routing.md#failover) (`resume`)",
    "resume+penalty": "The same, under a frequency or presence penalty (`resume+penalty`)",
}
_PAGE = """\
# Request fields against engines

Generated from the code by `make generated`. A field marked `-` is routed to another replica or
refused, unless its value is neutral. A Triton model can have less than its column, depending on its
inputs, and some engines [limit the values](remote-engines.md). `/v1/models` has each replica's own
capabilities.

{table}

The gateway itself handles these, so they work on every engine, though `best_of` needs `logprobs`
and the fields of beam search need `next`:
{everywhere}.

These are accepted and have no effect: {ignored}.
So is `moderation`, which `x-tokenport-approximated` then names.

These are refused on every engine, unless their value asks for nothing: {refused}.
"""


def page() -> str:
    columns: dict[str, frozenset[str]] = {}
    for name in BUILT_IN:
        for has_url in (False, True):
            columns |= find_adapter(name, has_url).variants
    rows = [["Field", *columns], ["---"] * (1 + len(columns))]
    for name in sorted(CAPABILITIES):
        label = _LABELS.get(name, f"`{name.replace('=', ': ')}`")
        rows.append([label, *("yes" if name in able else "-" for able in columns.values())])
    groups: dict[str, list[str]] = {"everywhere": [], "ignored": [], "refused": []}
    fields = (
        LogprobsRequest.model_fields | CompletionRequest.model_fields | ChatRequest.model_fields
    )
    for name in sorted(fields.keys() - {each.partition("=")[0] for each in CAPABILITIES}):
        description = fields[name].description or ""
        if description.startswith("Another name") or name in (
            "skip_special_tokens",
            "response_format",
            "moderation",
            "routed_experts_prompt_start",
        ):
            continue
        first_word = description.partition(",")[0]
        group = {"Accepted": "ignored", "Refused": "refused"}.get(first_word, "everywhere")
        groups[group].append(f"`{name}`")
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return _PAGE.format(table=table, **{group: ", ".join(names) for group, names in groups.items()})


if __name__ == "__main__":
    print(page(), end="")
