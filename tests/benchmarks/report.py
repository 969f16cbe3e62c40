"""What every benchmark prints: its figures, and their ratios beside the targets."""

from statistics import median


class Report:
    def __init__(self):
        self.missed = []

    def heading(self, text):
        print(f"\n{text}", flush=True)

    def figure(self, name, value, unit="", note=""):
        shown = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
        print(f"  {name:<58}{shown:>9} {unit:<9}{note}".rstrip(), flush=True)

    def at_least(self, name, value, target, unit="x"):
        self._judge(name, value, unit, f"at least {target:g}", value >= target)

    def at_most(self, name, value, target, unit="x"):
        self._judge(name, value, unit, f"at most {target:g}", value <= target)

    def _judge(self, name, value, unit, target, holds):
        self.figure(name, value, unit, f"target: {target}{'' if holds else ', MISSED'}")
        if not holds:
            self.missed.append(name)


def in_turns(contenders, rounds):
    """Each one's median result. They take turns, so that a slow minute falls on all of them."""
    results = [{name: run() for name, run in contenders.items()} for _ in range(rounds)]
    return {name: median(each[name] for each in results) for name in contenders}
