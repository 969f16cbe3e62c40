"""The fields that ask for a model's own tensors."""

from typing import Annotated

from pydantic import Field

from tokenport.params.validation import Fields

Layers = bool | Annotated[list[int], Field(min_length=1, max_length=1024, fail_fast=True)]


class TensorFields(Fields):
    output_scores: bool = False
    """Adds `scores`: the logits after masks, penalties, the temperature and the filters."""
    output_logits: bool = False
    """Adds `logits`, as the model gave them."""
    output_hidden_states: Layers = False
    """Adds `hidden_states`, of all layers or of those listed. 0 is the embeddings, -1 the last."""
    output_attentions: Layers = False
    """Adds `attentions`, of all layers or of those listed."""
