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


def lane_of(item):
    """The tests of a lane run in one process."""
    engine = item.callspec.params.get("engine") if hasattr(item, "callspec") else None
    uses = {*item.fixturenames, str(engine)}
    if uses & _REMOTE:
        return "remote"
    return "local" if uses & _LOCAL else f"{item.path.parent.name}.{item.path.stem}"


def urgency(item):
    """The long lanes go first, so that neither process is left with one at the end."""
    return lane_of(item) != "remote", lane_of(item) != "local", not item.get_closest_marker("slow")


def is_last_with_its_engines(item, following):
    return lane_of(item) in ("local", "remote") and lane_of(following) != lane_of(item)
