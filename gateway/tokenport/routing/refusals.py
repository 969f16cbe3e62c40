"""The errors for a request that no replica can take."""

from tokenport.errors import ApiError
from tokenport.routing import quarantine
from tokenport.routing.replicas.replica import Replica

_FEATURE_NAMES = {
    "prompt_logprobs": "Scoring a prompt (echo with logprobs, prompt_logprobs or /v1/logprobs)",
    "prompt_logprobs+temperature": "Scoring a prompt at a temperature",
    "return_token_ids": "return_token_ids (which skip_special_tokens: false needs too)",
    "structured_outputs": "This constraint on the output",
    "image_url": "An image",
    "input_audio": "A sound",
    "video_url": "A video",
    "embeddings": "Embedding",
    "transcriptions": "Transcription",
    "pooling": "A pooling that the model's own files do not name",
    "dense": "A Dense layer, which a server that pools by itself may or may not have applied,",
    "include_prompt": "Leaving the prompt out of the pooling, as the model's files ask,",
    "prompt": "This prompt",
    "encoder_decoder": "An encoder-decoder model",
    "prompt_logprob_token_ids": "Scoring chosen ids at a prompt's positions",
    "lora": "This LoRA adapter",
}


def unavailable(model: str, replicas: list[Replica]) -> ApiError:
    states = "; ".join(
        f"'{replica.name}' is {status.state}" + (f" ({status.reason})" if status.reason else "")
        for replica in replicas
        for status in [replica.status]
    )
    why = states or "DNS lists none"
    message = f"No replica of model '{model}' can serve this request now: {why}."
    return ApiError(message, code="model_unavailable", status=503, retry_after=2)


def no_such_version(model: str, version: str, replicas: list[Replica]) -> ApiError:
    versions = {each.weight_version for each in replicas if each.is_current}
    known = ", ".join(f"'{each}'" for each in sorted(filter(None, versions))) or "none for now"
    message = (
        f"No replica of model '{model}' serves weight_version '{version}'. They have: {known}."
    )
    return ApiError(message, "weight_version", code="weight_version_unavailable", status=409)


def unsupported(model: str, refused: dict[Replica, dict[str, str]]) -> ApiError:
    # If no one field is lacking everywhere, it is their combination that no replica has.
    names = [set(reasons) for reasons in refused.values()]
    fields = sorted(set.intersection(*names))[:1] or sorted(set.union(*names))
    what = " with ".join(_FEATURE_NAMES.get(field, field) for field in fields)
    why = "; ".join(
        f"replica '{replica.name}' ({replica.config.engine}) {', '.join(reasons.values())}"
        for replica, reasons in refused.items()
    )
    return ApiError(
        f"{what} is not available for model '{model}': {why}. "
        "Change the request, or add a replica whose engine can honour it.",
        fields[0].partition("=")[0].rpartition("+")[2],
        code="unsupported_parameter",
    )


def beam_search_unsupported(lacking_next: ApiError) -> ApiError:
    why = (
        "Beam search reads the likeliest tokens after each beam (next): a few more than "
        "num_beams, or with sampling top_k of them, which without top_k is all."
    )
    return ApiError(f"{why} But {lacking_next.message}", "num_beams", code=lacking_next.code)


def quarantined(model: str) -> ApiError:
    message = (
        f"Two replicas of model '{model}' went down in turn while they had this prompt, which may "
        f"be the cause. It is refused for {quarantine.SECONDS} seconds from then."
    )
    return ApiError(message, code="prompt_quarantined", status=503)
