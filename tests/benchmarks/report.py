"""What every benchmark prints: its figures, and their ratios beside the targets."""

from statistics import median


class Median(float):
    """The median of some rounds. One over another is the median of the rounds' own ratios."""

    def __new__(cls, rounds):
        value = super().__new__(cls, median(rounds := list(rounds)))
        value.rounds = rounds
        return value

    def __truediv__(self, other):
        if not isinstance(other, Median):
            return float(self) / other
        return Median(a / b for a, b in zip(self.rounds, other.rounds, strict=True))


class Report:
    def __init__(self):
        self.missed = []

    def heading(self, text):
        print(f"\n{text}", flush=True)

    def figure(self, name, value, unit="", note=""):
        spread = ""
        if isinstance(value, Median):
            rounds = value.rounds
            spread = f"({_shown(min(rounds))} to {_shown(max(rounds))} in {len(rounds)})"
        print(f"  {name:<58}{_shown(value):>9} {unit:<12}{spread:<26}{note}".rstrip(), flush=True)

    def at_least(self, name, value, target, unit="x"):
        self._judge(name, value, unit, f"at least {target:g}", value >= target)

    def at_most(self, name, value, target, unit="x"):
        self._judge(name, value, unit, f"at most {target:g}", value <= target)

    def _judge(self, name, value, unit, target, holds):
        self.figure(name, value, unit, f"target: {target}{'' if holds else ', MISSED'}")
        if not holds:
            self.missed.append(name)


def _shown(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def in_turns(contenders, rounds):
    """Each one's median result. They take turns, so that a slow minute falls on all of them."""
    results = [{name: run() for name, run in contenders.items()} for _ in range(rounds)]
    return {name: Median(each[name] for each in results) for name in contenders}
