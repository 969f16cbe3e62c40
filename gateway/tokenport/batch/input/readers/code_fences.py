"""The Markdown code fences that come along when a file is pasted from a chat."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from tokenport.batch.input.rows import InputRow
from tokenport.batch.settings import BatchError

FENCE = re.compile(r"[ \t]*(?:`{3,}|~{3,})[ \t]*[\w+.-]*[ \t]*$", re.MULTILINE)


def is_fence(line: str) -> bool:
    return FENCE.match(line) is not None


def between_fences(path: Path, rows: Iterable[tuple[int, InputRow | None]]) -> Iterator[InputRow]:
    """Yield the rows from pairs of a line number and a row, in which None stands for a fence.

    A fence among the rows stops the job, since the lines on one side may be the chat's own words.
    """
    has_rows, fence_line = False, 0
    for line, row in rows:
        if row is None:
            fence_line = fence_line or (line if has_rows else 0)
        elif fence_line:
            raise BatchError(
                f"{path}:{fence_line}: this code fence has text both above and below it. "
                "Remove the fences, and any line that is not a row."
            )
        else:
            has_rows = True
            yield row
