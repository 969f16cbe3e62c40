"""The tokens with which a model ends its turn, as its chat template and its formats show them."""

from tokenport.errors import ApiError
from tokenport.formats.descriptions import ReasoningFormat
from tokenport.text.chat.renderer import ChatInput, ChatRenderer
from tokenport.text.chat.trial_messages import ANSWER, QUESTION
from tokenport.text.tokenizer.vocabulary import Vocabulary


def end_of_turn_id(
    renderer: ChatRenderer, vocabulary: Vocabulary, reasoning: ReasoningFormat | None = None
) -> int | None:
    """Return the control token that the chat template writes after an assistant turn, if any."""
    try:
        text = renderer.render(ChatInput([QUESTION, ANSWER]), False).string
    except ApiError:
        return None
    after = text.partition(ANSWER["content"])[2]
    if reasoning:
        after = after[reasoning.past_answer_closings(after, 0) :]
    found = [name for name in vocabulary.control_named if after.lstrip().startswith(name)]
    return vocabulary.control_named[max(found, key=len)] if found else None


def written_control_ids(
    names: tuple[str, ...], renderer: ChatRenderer, vocabulary: Vocabulary
) -> set[int]:
    """Return the ids of those of the named control tokens that the chat template uses."""
    ids = vocabulary.control_named
    return {ids[name] for name in names if name in ids and name in renderer.source}
