"""The models' states as files in `state_dir`. The system's file locks keep gateways apart."""

import asyncio
import fcntl
import os
import secrets
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import IO, TypeVar

from tokenport.control.storage.state_store import StoreAway
from tokenport_adapters.errors import LoadError

T = TypeVar("T")


class FolderStore:
    def __init__(self, folder: Path) -> None:
        self.folder, self._id = folder, secrets.token_hex(8)
        self._announced: dict[str, tuple[IO[bytes], int]] = {}
        try:
            (folder / "locks").mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise LoadError(f"state_dir '{folder}' cannot be used: {error.strerror}") from None

    async def read(self, name: str) -> bytes | None:
        return await _in_a_thread(lambda: self._read(name))

    async def swap(self, name: str, old: bytes | None, new: bytes) -> bool:
        return await _in_a_thread(lambda: self._swap(name, old, new))

    @asynccontextmanager
    async def try_lock(self, name: str) -> AsyncIterator[bool]:
        with await _in_a_thread(lambda: self._lock_file(f"{name}.update").open("ab")) as file:
            yield _try_to_lock(file)

    async def announce(self, name: str, revision: int) -> None:
        file, known = self._announced.get(name, (None, None))
        if revision != known:
            with _as_outage():
                # A gateway is alive for as long as it holds its file's lock.
                if not file:
                    file = self._lock_file(f"{name}.gateway-{self._id}").open("wb")
                    fcntl.flock(file, fcntl.LOCK_EX)
                os.pwrite(file.fileno(), b"%20d" % revision, 0)
            self._announced[name] = file, revision

    async def announced(self, name: str) -> list[int]:
        return await _in_a_thread(lambda: list(self._others(name)))

    async def withdraw(self, name: str) -> None:
        if known := self._announced.pop(name, None):
            with _as_outage(), known[0] as file:
                Path(file.name).unlink(missing_ok=True)

    def _read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return (self.folder / f"{name}.json").read_bytes()
        return None

    def _swap(self, name: str, old: bytes | None, new: bytes) -> bool:
        with self._lock_file(f"{name}.write").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if self._read(name) != old:
                return False
            with (partial := self.folder / f"{name}.partial").open("wb") as file:
                file.write(new)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.folder / f"{name}.json")
            folder = os.open(self.folder, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
            return True

    def _others(self, name: str) -> Iterator[int]:
        for path in (self.folder / "locks").glob(f"{name}.gateway-*"):
            with suppress(FileNotFoundError), path.open("r+b") as file:
                # An empty file is one that its gateway has not locked yet.
                if (text := file.read()) and not path.name.endswith(self._id):
                    if _try_to_lock(file):
                        path.unlink()
                    else:
                        yield int(text)

    def _lock_file(self, name: str) -> Path:
        return self.folder / "locks" / name


def _try_to_lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def _as_outage() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreAway(f"in state_dir, {str(error.strerror).lower()}") from error


async def _in_a_thread(work: Callable[[], T]) -> T:
    with _as_outage():
        return await asyncio.to_thread(work)
