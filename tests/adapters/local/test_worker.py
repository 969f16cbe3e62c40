"""The worker process behind a real gateway."""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from platform import libc_ver

import psutil
import pytest
from packaging.version import Version

from tests.support.gateway import serving
from tests.support.http import COMPLETIONS, events, wait_until
from tests.support.parts import SMOL, gguf
from tests.support.references.weights import checkpoint, checkpoint_gguf

ENDLESS = {"prompt": "Once", "max_tokens": 8000, "ignore_eos": True}


def is_idle(workers):
    def cpu_seconds():
        return sum(sum(worker.cpu_times()[:2]) for worker in workers)

    before = cpu_seconds()
    time.sleep(0.3)
    return cpu_seconds() - before < 0.03


def test_the_same_seed_gives_the_same_tokens_on_both_engines(
    transformers_gateway, llamacpp_gateway
):
    def sample(gateway):
        fields = {"max_tokens": 32, "ignore_eos": True, "return_token_ids": True}
        with ThreadPoolExecutor(24) as pool:
            choices = pool.map(
                lambda seed: gateway.complete("Once upon a time", seed=seed, **fields), range(24)
            )
            return [tuple(choice["token_ids"]) for choice in choices]

    first, second = sample(transformers_gateway), sample(llamacpp_gateway)
    assert len(set(first)) == 24
    assert sum(a == b and len(a) == 32 for a, b in zip(first, second, strict=True)) >= 22


@pytest.mark.parametrize(
    "fields",
    [
        {**ENDLESS, "stream": True},
        {**ENDLESS, "n": 200},
        {"prompt": [[n] * 8000 for n in range(100, 120)], "max_tokens": 1},
    ],
    ids=["mid-stream", "queued and unstreamed", "in prefill"],
)
def test_the_worker_stops_when_the_client_leaves(local, fields):
    """Each request would keep the worker busy for far longer than `wait_until` waits."""
    with local.abandon(COMPLETIONS, **fields):
        wait_until(lambda: not is_idle(local.workers()))
    wait_until(lambda: is_idle(local.workers()))
    assert local.complete("1 2 3 4", max_tokens=2, temperature=0)["text"] == " 5"


def test_the_gateway_process_never_loads_an_engine_library(local):
    local.chat([{"role": "user", "content": "Hi"}], max_tokens=1)
    processes = [psutil.Process(local.process.pid), local.workers()[0]]
    gateway, worker = (
        {Path(each.path).name for each in process.memory_maps()} for process in processes
    )
    assert not any(name.startswith(("libtorch", "libllama")) for name in gateway)
    assert any(name.startswith(("libtorch", "libllama")) for name in worker)


def test_the_device_is_in_the_log_and_on_the_replicas_card(local):
    (replica,) = local.replicas("smol").values()
    assert replica["device"].lower().startswith(("cpu", "cuda"))
    assert "smol: '{name}' runs on {device} in {precision}".format(**replica) in local.log


@pytest.mark.parametrize(
    ("tunables", "asks"), [("", True), ("glibc.malloc.hugetlb=0", False)], ids=["default", "off"]
)
def test_llama_cpps_weights_ask_for_huge_pages_unless_the_operator_says_no(tunables, asks):
    mode, (libc, release) = Path("/sys/kernel/mm/transparent_hugepage/enabled"), libc_ver()
    is_on_request = mode.exists() and "[madvise]" in mode.read_text()
    if not (is_on_request and libc == "glibc" and Version(release) >= Version("2.35")):
        pytest.skip("huge pages are not given on request here")
    # NumPy asks for its own large arrays.
    variables = os.environ | {"GLIBC_TUNABLES": tunables, "NUMPY_MADVISE_HUGEPAGE": "0"}
    with serving(file := checkpoint_gguf(0), env=variables) as gateway:
        mappings = Path(f"/proc/{gateway.workers()[0].pid}/smaps").read_text()
    found = re.findall(r"^Rss: +(\d+) kB$.*?^VmFlags:(.*?)$", mappings, re.MULTILINE | re.DOTALL)
    asked = 1024 * sum(int(size) for size, flags in found if "hg" in flags.split())
    assert (asked > file.stat().st_size / 2) == asks


@pytest.fixture(params=["transformers", "llamacpp"])
def tiny_source(request):
    return checkpoint(0) if request.param == "transformers" else checkpoint_gguf(0)


@pytest.mark.parametrize(
    ("tiny_source", "fault"),
    [("transformers", "kill"), ("llamacpp", "suspend")],
    indirect=["tiny_source"],
)
def test_a_worker_that_dies_or_hangs_ends_its_streams_with_an_error_and_is_restarted(
    tiny_source, fault
):
    with serving(tiny_source, "--name", "tiny", "-o", "step_timeout=3") as gateway:
        fields = {"prompt": "Once", "max_tokens": 4, "seed": 1}
        before = gateway.complete(**fields)["text"]
        with gateway.open_stream(
            COMPLETIONS, prompt="Once", max_tokens=250, n=500, ignore_eos=True
        ) as response:
            stream = events(response)
            next(stream)
            getattr(gateway.workers()[0], fault)()
            *_, last = stream
        assert "worker process died" in last["error"]["message"]
        gateway.wait_for("/ready")
        assert gateway.complete(**fields)["text"] == before


def test_scoring_many_prompts_takes_bounded_memory(tiny_source):
    """All the logits at once would be 20 x 256 x 49,152 x 4 bytes, or 1 GB."""
    with serving(tiny_source) as gateway:
        (worker,) = gateway.workers()
        peak = resting = worker.memory_info().rss
        with ThreadPoolExecutor(1) as pool:
            prompts = [list(range(100 + n, 356 + n)) for n in range(20)]
            scoring = pool.submit(gateway.score, prompt=prompts, top_logprobs=20)
            while not scoring.done():
                peak = max(peak, worker.memory_info().rss)
                time.sleep(0.01)
    assert [len(result["top_logprobs"][-1]) for result in scoring.result()] == [20] * 20
    assert peak - resting < 500e6


def test_a_folder_of_gguf_files_needs_only_a_filename(tmp_path):
    for precision in ("f32", "q8_0"):
        (tmp_path / f"smol-{precision}.gguf").symlink_to(gguf(SMOL, precision))
    with serving(
        tmp_path, "--name", "smol", "-o", "filename=*q8_0.gguf", "-o", "n_ctx=256"
    ) as gateway:
        choice = gateway.chat(
            [{"role": "user", "content": "What is the capital of France?"}], temperature=0
        )
        assert (choice["finish_reason"], "Paris" in choice["message"]["content"]) == ("stop", True)
        assert gateway.replicas("smol")["llamacpp"]["precision"] == "q8_0"
        assert "Loading smol-q8_0.gguf: 100%" in gateway.log
