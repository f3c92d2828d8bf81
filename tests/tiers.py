"""Which tests run when. It is a pytest plugin.

Unmarked tests are quick, and `make test` runs them. They have each law and each common mechanism. Those marked `slow`
have all other mechanisms, such as several processes: `make test-slow` and CI run them. Those marked `repeated` try a
mechanism again in other settings, or train until a model has learned. They run only with ALL=1.

`@pytest.mark.cases(quick=[...], slow=[...])` sorts a parametrised test's cases by their ids. The rest are repeated.
"""

import collections
import os

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    ids = collections.defaultdict(set)
    for item in items:
        if mark := item.get_closest_marker("cases"):
            quick, slow = mark.kwargs.get("quick", ()), mark.kwargs.get("slow", ())
            ids[item.nodeid.partition("[")[0], frozenset([*quick, *slow])].add(item.callspec.id)
            if item.callspec.id not in quick:
                item.add_marker("slow" if item.callspec.id in slow else "repeated")
    if not any("[" in argument for argument in config.args):
        for (test, named), collected in ids.items():
            if unknown := named - collected:
                raise pytest.UsageError(f"{test} has no case {min(unknown)}. It has {sorted(collected)}.")
    if not os.environ.get("ALL"):
        items[:] = [item for item in items if not item.get_closest_marker("repeated")]


def pytest_terminal_summary(terminalreporter, config):
    if not os.environ.get("ALL"):
        slow = "`make test-slow` runs the slow tests, and " if "not slow" in config.option.markexpr else ""
        terminalreporter.write_line(f"Not everything ran: {slow}ALL=1 adds the repeated tests.")
