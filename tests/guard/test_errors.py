"""An error in the guard's own code does not reach the engine."""

import pytest

from kvforensics.probe.guard.errors import ErrorCatcher


def test_an_error_is_reported_once_and_without_its_message():
    reports = []
    catcher = ErrorCatcher(reports.append)
    for _ in range(2):
        with catcher:
            raise ValueError("a customer's text")
    [report] = reports
    assert report.startswith("ValueError at test_errors.py:")
    assert "customer" not in report


def test_an_interrupt_still_reaches_the_engine():
    with pytest.raises(KeyboardInterrupt), ErrorCatcher(pytest.fail):
        raise KeyboardInterrupt
