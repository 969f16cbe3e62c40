"""Shares the tests out among pytest-xdist's processes, so that no engine starts in two."""

import os

_LOCAL = {"local", "transformers", "llamacpp", "transformers_gateway", "llamacpp_gateway"}
_REMOTE = {"vllm", "llama_server", "triton"}
_REMOTE |= {f"{name}_{part}" for name in _REMOTE for part in ("url", "gateway")}
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "LOKY_MAX_CPU_COUNT", "LLAMA_ARG_THREADS")


def share_the_cores():
    """Engines spin while they wait for their own threads, so too many would starve each other."""
    if processes := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
        threads = max(1, len(os.sched_getaffinity(0)) // processes)
        os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(threads)))


def shared_engines(item):
    """Which of the session's engines the test uses, if any."""
    if marker := item.get_closest_marker("engines"):
        return marker.args[0]
    engine = item.callspec.params.get("engine") if hasattr(item, "callspec") else None
    uses = {*item.fixturenames, str(engine)}
    return "remote" if uses & _REMOTE else "local" if uses & _LOCAL else None


def lane_of(item):
    """The tests of a lane run in one process. The large ones wait for the local engines' memory."""
    after_local = item.get_closest_marker("large") and "local"
    return shared_engines(item) or after_local or f"{item.path.parent.name}.{item.path.stem}"


def urgency(item):
    """The long lanes go first, so that no process is left with one at the end."""
    lane, is_slow = lane_of(item), bool(item.get_closest_marker("slow"))
    return lane != "remote", lane != "local", not shared_engines(item), not is_slow


def is_last_with_its_engines(item, following):
    return shared_engines(item) not in (None, shared_engines(following))
