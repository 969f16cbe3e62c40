"""Checks, as a model loads, that its settings, its tokenizer and its own engines fit each other."""

from collections.abc import Iterable

from pydantic import ValidationError

from tokenport.config.schema import ModelConfig, ModelDefaults
from tokenport.params.sampling_fields import SamplingFields
from tokenport.params.validation import first_problem
from tokenport.routing.replicas.replica import Replica
from tokenport.text.load import ModelText
from tokenport.text.tokenizer.vocabulary import Vocabulary
from tokenport_adapters.errors import LoadError
from tokenport_adapters.protocol import EngineInfo


def check_replica(replica: Replica, text: ModelText, context_length: int | None) -> None:
    info = replica.engine.info
    if info and (mismatch := _mismatch(info, text.tokenizer.vocabulary, context_length or 0)):
        raise LoadError(f"replica '{replica.name}': {mismatch}")
    if info and info.has_dense and text.embedding and text.embedding.dense:
        raise LoadError(
            f"replica '{replica.name}': its file holds Dense layers, which the gateway would apply "
            "again. Convert it without --sentence-transformers-dense-modules"
        )


def resolve_defaults(config: ModelConfig, text: ModelText) -> ModelDefaults:
    """Return the config's sampling defaults, over the model's generation config if asked."""
    defaults = config.defaults
    if config.use_generation_config:
        stated = text.generation_config
        try:
            defaults = defaults.with_defaults(SamplingFields.model_validate(stated))
        except ValidationError as error:
            problem = first_problem(error, stated)
            raise LoadError(f"its generation config's {problem.where} {problem.message}") from None
    named: dict[str, Iterable[int]] = {
        "eos_token_ids": text.eos_ids,
        "defaults.logit_bias": map(int, defaults.logit_bias),
        "defaults.stop_token_ids": defaults.stop_token_ids,
        "defaults.allowed_token_ids": defaults.allowed_token_ids or (),
    }
    for key, ids in named.items():
        if (highest := max(ids, default=0)) >= len(text.tokenizer.vocabulary):
            raise LoadError(f"{key} holds token id {highest}, which the tokenizer lacks")
    return defaults


def _mismatch(info: EngineInfo, vocabulary: Vocabulary, context_length: int) -> str | None:
    if info.context_length < context_length:
        held = info.context_length
        return f"its context holds {held} tokens, but context_length is {context_length}"
    if info.vocab_size < len(vocabulary) - len(vocabulary.control_ids):
        return f"it has {info.vocab_size} token ids, but the tokenizer has {len(vocabulary)}"
    for token, piece in info.sample_pieces:
        # Less spaces, which WordPiece's decoder leaves out before punctuation.
        if token < len(vocabulary) and (ours := vocabulary.piece(token)).strip() != piece.strip():
            return (
                f"its vocabulary is not the tokenizer's: id {token} is {piece!r} there, and "
                f"{ours!r} here"
            )
    return None
