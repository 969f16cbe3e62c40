"""The CPU time of a streamed token in Responses and Messages, beside chat's."""

from functools import partial

from tests.benchmarks import peers
from tests.benchmarks.report import Median
from tests.support.engines.servers import stand_in


def run(report):
    for heading, limits in (("", {}), (", never holding tokens", {"max_stream_delay": 0})):
        with stand_in(seconds_per_step=0.02) as url:
            costs = peers.cost(partial(peers.tokenport, limits=limits), url, "dialects")
        costs = {name: Median(costs[name]) for name in ("chat", "Responses", "Messages")}
        report.heading(f"A streamed token in each dialect{heading}")
        report.figure("chat", costs["chat"], "µs")
        for name in ("Responses", "Messages"):
            report.at_most(f"{name}, as a multiple of chat", costs[name] / costs["chat"], 1.3)
