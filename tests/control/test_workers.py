"""Several gateway processes on one port behave as one gateway."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import psutil
import pytest
import yaml

from tests.support.engines.servers import stand_in, valkey
from tests.support.gateway import free_port, has_ended, run_cli, serving, smol_config
from tests.support.http import ADMIN_KEY, COMPLETIONS, Client, events, wait_until

pytestmark = pytest.mark.slow

VLLM = {"engine": "vllm", "url": "http://127.0.0.1:1"}


@pytest.fixture(scope="module")
def replica():
    with stand_in(seconds_per_step=0.01) as url:
        yield {"engine": "vllm", "url": url}


@contextmanager
def two_workers(config):
    with serving("--workers", 2, config=config) as gateway:
        yield gateway


def clients_of(gateway, key=None):
    """Return a client for each worker that listens, by its process."""
    found = {}

    def has_all():
        client = Client(gateway.url, key=key, keepalive=60)
        response = client.http.get("/health")
        port = response.extensions["network_stream"].get_extra_info("client_addr")[1]
        for worker in psutil.Process(gateway.process.pid).children():
            if not has_ended(worker) and any(
                each.raddr and each.raddr.port == port for each in worker.net_connections()
            ):
                found[worker] = client
        return len(found) == 2

    wait_until(has_all)
    for client in found.values():
        wait_until(lambda each=client: each.send(COMPLETIONS, prompt="a").status_code != 503)
    return found


def test_a_dead_worker_is_replaced_while_streams_go_on_and_no_counter_falls(replica):
    with two_workers(smol_config(replica)) as gateway:
        (victim, doomed), (_, survivor) = clients_of(gateway).items()
        before = survivor.metric("generated_tokens_total")
        for client in (doomed, survivor):
            client.complete("a", max_tokens=5)
        assert doomed.metric("generated_tokens_total") == before + 10
        assert doomed.metric("workers") == 2
        assert doomed.metric("replica_up") == doomed.metric("replica_info") == 1
        usage = {"stream_options": {"include_usage": True}}
        with survivor.open_stream(COMPLETIONS, prompt="a", max_tokens=100, **usage) as stream:
            victim.kill()
            assert list(events(stream))[-2]["usage"]["completion_tokens"] == 100
        assert survivor.metric("generated_tokens_total") == before + 110
        assert victim not in clients_of(gateway)
        assert "is replaced" in gateway.log and gateway.log.count("ready at") == 1
        for path in ("/sessions", "/abort_request"):
            body = {"rid": "a"} if "abort" in path else {}
            assert "shared_limits" in survivor.refused(path, **body)["message"]
        workers = list(clients_of(gateway))
    assert gateway.process.returncode == 0 and all(map(has_ended, workers))


def test_max_concurrency_is_divided_and_workers_end_with_their_parent(replica):
    with two_workers(smol_config(replica | {"max_concurrency": 3})) as gateway:
        clients = clients_of(gateway)
        with ThreadPoolExecutor(2) as threads:
            for each in clients.values():
                threads.submit(each.complete, "a", n=4, max_tokens=100)
            wait_until(lambda: gateway.metric("sequences_waiting") == 5)
            assert gateway.metric("sequences_running") == 3
        gateway.process.kill()
        wait_until(lambda: all(map(has_ended, clients)))


def test_limits_sessions_drains_and_reloads_hold_for_all_workers(replica):
    with valkey(port := free_port()):
        keys = [{"name": "a", "key": "first-key"}, {"name": "b", "key": "limited-key"}]
        keys[1]["requests_per_minute"] = 3
        store = {"url": f"redis://127.0.0.1:{port}"}
        config = smol_config(replica, api_keys=keys, admin_key=ADMIN_KEY, shared_limits=store)
        with two_workers(config) as gateway:
            (worker, one), (_, other) = clients_of(gateway, "first-key").items()

            def status(client, key):
                headers = {"authorization": f"Bearer {key}"}
                body = {"prompt": "a", "max_tokens": 1}
                return client.http.post(COMPLETIONS, json=body, headers=headers).status_code

            assert [status(x, "limited-key") for x in (one, other) * 2] == [200, 200, 200, 429]
            name = one.post("/sessions")["id"]
            other.post(f"/sessions/{name}{COMPLETIONS}", prompt="a")
            assert len(one.http.get(f"/sessions/{name}/traces").json()["data"]) == 1
            one.admin("models/smol/replicas/vllm/drain").raise_for_status()
            assert other.replicas("smol")["vllm"]["state"] == "draining"
            other.admin("models/smol/replicas/vllm/resume").raise_for_status()

            gateway.rewrite_config(config | {"shared_limits": None})
            assert "--workers 2" in one.admin("reload").json()["error"]["message"]
            gateway.rewrite_config(config | {"api_keys": [{"name": "a", "key": "second-key"}]})
            one.admin("reload").raise_for_status()
            wait_until(lambda: status(other, "second-key") == 200)
            # A replacement has the config that is in force, and not what the file holds by then.
            wait_until(lambda: gateway.log.count("reloaded") == 3)
            gateway.rewrite_config("models: [")
            worker.kill()
            wait_until(lambda: "is replaced" in gateway.log)
            for client in clients_of(gateway, "second-key").values():
                assert (status(client, "first-key"), status(client, "second-key")) == (401, 200)
            gateway.process.send_signal(signal.SIGHUP)
            wait_until(lambda: gateway.log.count("the reload is refused") == 3)
            assert gateway.metric("config_last_reload_successful") == 0


@pytest.mark.parametrize(
    ("replica", "settings", "cause"),
    [
        ({}, {}, "replicas[0]: with --workers 2, each would start a transformers engine"),
        (VLLM | {"max_concurrency": 1}, {}, "max_concurrency: is divided"),
        (VLLM, {"admin_key": ADMIN_KEY}, "admin_key: with --workers 2"),
        (VLLM, {"api_keys": [{"name": "a", "key": "a-key", "max_concurrency": 1}]}, "shared_lim"),
        (VLLM, {"model": {"chat_template": "{% if %}"}}, "template"),
    ],
)
def test_what_cannot_be_served_stops_the_start_with_one_line(tmp_path, replica, settings, cause):
    (file := tmp_path / "config.yaml").write_text(yaml.safe_dump(smol_config(replica, **settings)))
    result = run_cli("serve", "--config", file, "--workers", 2, "--port", 0)
    (line,) = [each for each in result.stderr.splitlines() if each.startswith("error: ")]
    assert (result.returncode, cause in line, "Traceback" in result.stderr) == (1, True, False)


def test_a_port_that_workers_share_is_not_shared_with_another_gateway(replica, tmp_path):
    (file := tmp_path / "config.yaml").write_text(yaml.safe_dump(smol_config(replica)))
    with two_workers(smol_config(replica)) as gateway:
        port = httpx.URL(gateway.url).port
        assert "in use" in run_cli("serve", "--config", file, "--workers", 2, "--port", port).stderr
