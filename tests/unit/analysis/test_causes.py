"""Known causes are recognised, and what one of them spreads over several lines is judged as a whole."""

from collections import Counter

import pytest

from tracer.analysis.leaks.answer import Findings
from tracer.analysis.leaks.judge import Trend
from tracer.analysis.leaks.leak import Leak, LeakKind, by_site
from tracer.model.causes import cause_of
from tracer.model.codes import Domain
from tracer.model.devices import CPU


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["dict", "kept.append(torch.compile(function))", "step", "train.py"], "compiler_caches"),
        ([None, "return wrap(model)", "compile", "/env/torch/__init__.py", "step", "train.py"], "compiler_caches"),
        (["str", "kept.append(re.compile(text))", "compile", "/env/re/__init__.py"], None),
        (["str", "log.append(text)", "forward", "model.py", "_fn", "/env/torch/_dynamo/eval_frame.py"], None),
    ],
)
def test_compiling_is_told_from_running_what_was_compiled(names, expected):
    cause = cause_of(names)
    assert (cause and cause.name) == expected


def listed_bytes(cause):
    def leak(site):
        found = Leak(LeakKind.NEVER_FREED, Trend.GROWING, site, CPU, 0, 10**9, domain=Domain.PYTHON, cause=cause)
        found.grown_bytes = found.bytes_per_second = 600_000
        found.pids, found.bytes_by_stack = [1], Counter({site: 600_000})
        return found

    return [each.grown_bytes for each in Findings(by_site([leak(1), leak(2)]), [], 1_000_000).leaks]


def test_lines_below_the_minimum_growth_are_summed_only_if_their_cause_spreads_over_lines():
    assert listed_bytes(cause_of(["torch._dynamo.guards"])) == [1_200_000]
    assert listed_bytes(cause_of(["matplotlib._pylab_helpers"])) == listed_bytes(None) == []
