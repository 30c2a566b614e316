"""pytest hooks that choose the tests for this machine, and that can turn an unexpected skip into a failure."""

import pytest

from support.machine import why_no_gpu

# With --strict-skips, the reason for a skip must start with one of these.
ALLOWED_SKIPS = ("no GPU", "slow", "download refused")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that take minutes")
    parser.addoption("--cuda12", action="store_true", help="run the tests that need the cuda12 extra, and no others")
    parser.addoption("--strict-skips", action="store_true", help=f"fail a skip, unless for: {', '.join(ALLOWED_SKIPS)}")


def pytest_collection_modifyitems(config, items):
    def is_selected(item):
        return ("cuda12" in item.fixturenames) == config.getoption("--cuda12")

    config.hook.pytest_deselected(items=[item for item in items if not is_selected(item)])
    items[:] = filter(is_selected, items)
    for item in items:
        # In front of the test's own conditions, which need not hold on a machine that cannot run it anyway.
        if item.get_closest_marker("gpu") and why_no_gpu():
            item.add_marker(pytest.mark.skipif(True, reason=f"no GPU: {why_no_gpu()}"), append=False)
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skipif(True, reason="slow: run scripts/test --slow"), append=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _check_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _check_skip((yield), collector.config)


def _check_skip(report, config):
    if report.skipped and config.getoption("--strict-skips") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not reason.startswith(ALLOWED_SKIPS):
            report.outcome = "failed"
            report.longrepr = f"skipped for a reason that --strict-skips does not allow: {reason}"
    return report
