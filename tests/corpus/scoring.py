"""Compares what `leaks` says of recorded programs with what they did."""

import json
from dataclasses import dataclass

from click.testing import CliRunner

from tracer.cli import main

RATE_TOLERANCE, HEAP_RATE_TOLERANCE = 0.2, 0.3


def names_a_culprit(site, module, culprits):
    """An entry must have the marked line as its site, or as one of the two callers that lead to it."""
    own = [frame for frame in (site, *site["callers"]) if "/corpus/" in (frame["file"] or "")][:2]
    return any(frame["file"].endswith(module.replace(".", "/") + ".py") and frame["line"] in culprits for frame in own)


@dataclass
class Result:
    name: str
    truth: dict
    report: dict

    @classmethod
    def of(cls, trace):
        result = CliRunner().invoke(main.tensorsnoop, ["leaks", "--json", "-i", str(trace)], catch_exceptions=False)
        return cls(trace.stem, json.loads(trace.with_suffix(".json").read_text()), json.loads(result.stdout))

    @property
    def answer(self):
        return self.report["answer"]

    @property
    def has_right_line(self):
        if self.answer != "leak" or not self.report["sites"]:
            return False
        return names_a_culprit(self.report["sites"][0], self.truth["module"], self.truth["culprits"])

    @property
    def rate_error(self):
        """Gives the relative error of the first line's rate. With --heap, its entries in all domains are summed."""
        sites = self.report["sites"]
        same = [each for each in sites if (each["file"], each["line"]) == (sites[0]["file"], sites[0]["line"])]
        rates = (each["bytes_per_second"] for each in (same if self.truth["part"] == "heap" else sites[:1]))
        return sum(rates) / max(1, self.truth["bytes_per_second"]) - 1

    @property
    def has_right_rate(self):
        return abs(self.rate_error) <= (HEAP_RATE_TOLERANCE if self.truth["part"] == "heap" else RATE_TOLERANCE)

    @property
    def interval_covers(self):
        """Tells whether the first site's interval covers the true rate, or gives None if the rate is exact."""
        interval = self.report["sites"][0]["bytes_per_second_interval"]
        return interval and interval[0] <= self.truth["bytes_per_second"] <= interval[1]

    @property
    def fault(self):
        label = self.truth["label"]
        if label == "healthy" and (self.answer != "no_leak" or self.report["sites"]):
            return f"{self.answer}, with {len(self.report['sites'])} sites"
        if label == "leak" and not self.has_right_line:
            return "leak, without the right line first" if self.answer == "leak" else self.answer
        if label == "leak" and not self.has_right_rate:
            return f"the rate is off by {self.rate_error:+.0%}"
        return None


def scores(results):
    """Returns each measure as a count and the number of programs that it is out of."""
    healthy, leaks = ([each for each in results if each.truth["label"] == label] for label in ("healthy", "leak"))
    named = [each for each in leaks if each.has_right_line]
    estimated = [each for each in named if each.interval_covers is not None]
    measures = {
        "healthy, called a leak": (healthy, lambda each: each.answer == "leak"),
        "leaks, called no leak": (leaks, lambda each: each.answer == "no_leak"),
        "undecided": (healthy + leaks, lambda each: each.answer == "undecided"),
        "leaks found": (leaks, lambda each: each.answer == "leak"),
        "right line first": (leaks, lambda each: each.has_right_line),
        "rate within tolerance": (named, lambda each: each.has_right_rate),
        "interval covers the rate": (estimated, lambda each: each.interval_covers),
    }
    return {name: (sum(map(test, among)), len(among)) for name, (among, test) in measures.items()}
