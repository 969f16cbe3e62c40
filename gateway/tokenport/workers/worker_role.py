"""One worker's place among a gateway's processes."""

from dataclasses import dataclass
from mmap import mmap
from multiprocessing.connection import Connection
from pathlib import Path


@dataclass(frozen=True, slots=True)
class WorkerRole:
    index: int
    count: int
    metrics_folder: Path
    supervisor: Connection
    """Takes the config in force, once the worker listens and after each reload."""
    start_flag: mmap
    """A shared byte, which the supervisor sets once every worker has listened."""

    @property
    def have_all_started(self) -> bool:
        return bool(self.start_flag[0])
