"""The gateway's own CPU time, memory and start, beside LiteLLM's and smg's."""

from functools import partial

from tests.benchmarks import peers
from tests.benchmarks.report import Median
from tests.support.engines.servers import stand_in

ROUNDS = 3
BARE = "A bare relay on the same libraries"
UNGATHERED = "Tokenport, with gathering off"
GATEWAYS = {
    "Tokenport": peers.tokenport,
    UNGATHERED: partial(peers.tokenport, limits={"max_stream_delay": 0}),
    "LiteLLM": peers.litellm,
    "smg": peers.smg,
    BARE: peers.bare_relay,
}
FIGURES = {
    "us_per_request": ("CPU for a request", "µs"),
    "us_per_token": ("CPU for a streamed token", "µs"),
    "us_per_token_top5": ("CPU for a token with 5 alternatives", "µs"),
    "median_ms": ("median wait for a lone request", "ms"),
    "rss_mb": ("memory", "MiB"),
    "start": ("start to ready", "s"),
}


def run(report):
    with stand_in(seconds_per_step=0.02) as url:
        rounds = [
            {name: peers.cost(start, url) for name, start in GATEWAYS.items()}
            for _ in range(ROUNDS)
        ]
    costs = {
        name: {key: Median(each[name][key] for each in rounds) for key in FIGURES}
        for name in GATEWAYS
    }
    for name, figures in costs.items():
        report.heading(name)
        for key, (what, unit) in FIGURES.items():
            report.figure(what, figures[key], unit)
    ours, litellm, smg = costs["Tokenport"], costs["LiteLLM"], costs["smg"]
    report.heading(f"LiteLLM {peers.LITELLM}, as a multiple of Tokenport")
    targets = {"us_per_request": 14, "us_per_token": 9, "us_per_token_top5": 9, "start": 3}
    for key, target in targets.items():
        report.at_least(f"{FIGURES[key][0]}, beside LiteLLM", litellm[key] / ours[key], target)
    report.heading(f"Tokenport, as a multiple of smg {peers.SMG}")
    for key, target in {"us_per_request": 2.5, "us_per_token": 1, "us_per_token_top5": 1.3}.items():
        report.at_most(f"{FIGURES[key][0]}, beside smg", ours[key] / smg[key], target)
    for key, target in {"us_per_token": 2, "us_per_token_top5": 2.4}.items():
        name = f"{FIGURES[key][0]}, with gathering off"
        report.at_most(name, costs[UNGATHERED][key] / smg[key], target)
    report.heading(f"{BARE}, as a multiple of smg")
    for key in ("us_per_request", "us_per_token", "us_per_token_top5"):
        report.figure(FIGURES[key][0], costs[BARE][key] / smg[key], "x")
    report.heading("Tokenport")
    report.at_most("memory", ours["rss_mb"], 150, "MiB")
