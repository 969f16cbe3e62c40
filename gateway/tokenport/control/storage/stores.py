"""The stores that the config in force names."""

from dataclasses import dataclass
from pathlib import Path

from tokenport.config.schema import Config
from tokenport.control.storage.folder_store import FolderStore
from tokenport.control.storage.redis_server import RedisServer
from tokenport.control.storage.redis_store import RedisStore
from tokenport.control.storage.state_store import StateStore


@dataclass(frozen=True, slots=True)
class Stores:
    server: RedisServer | None = None
    states: StateStore | None = None
    is_needed_at_start: bool = False
    """Whether a model waits for its stored state before it serves."""

    def changed_to(self, config: Config, takes_changes: bool) -> "Stores":
        """Return the stores of a config, with those that stay the same. May raise `LoadError`."""
        server, states = self.server, self.states
        if not (server and server.config == config.shared_limits):
            server = RedisServer(config.shared_limits) if config.shared_limits else None
        if folder := config.state_dir and Path(config.state_dir).expanduser().absolute():
            if not (isinstance(states, FolderStore) and states.folder == folder):
                states = FolderStore(folder)
        elif server is not self.server or not isinstance(states, RedisStore):
            states = RedisStore(server) if server else None
        return Stores(server, states, takes_changes or bool(folder))
