"""Prints each failure at once. pytest waits for the end, which a run may not reach."""


def pytest_runtest_logreport(report):
    if report.failed:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n", flush=True)


pytest_collectreport = pytest_runtest_logreport
