"""What a request costs with two workers, beside one."""

from functools import partial

from tests.benchmarks import peers
from tests.benchmarks.report import in_turns
from tests.support.engines.servers import stand_in, valkey
from tests.support.gateway import free_port


def request_cost(url, store, workers):
    start = partial(peers.tokenport, workers=workers, shared_limits={"url": store})
    return peers.cost(start, url, "requests")["us_per_request"]


def run(report):
    report.heading("CPU time for a request, with the key's limits in Valkey")
    with stand_in(seconds_per_step=0.02) as url, valkey(port := free_port()):
        cost = partial(request_cost, url, f"redis://127.0.0.1:{port}")
        costs = in_turns({workers: partial(cost, workers) for workers in (1, 2)}, 7)
    report.figure("one worker", costs[1], "µs")
    report.at_most("two workers, as a multiple of one", costs[2] / costs[1], 1.15)
