"""How far it went, from the gateway's log that the capture was opened with."""

from typing import NamedTuple

import pandas as pd

from kvforensics.analysis.capture import Capture
from kvforensics.analysis.scope.estimate import Scope, scope
from kvforensics.errors import BadInput


class Estimate(NamedTuple):
    scope: Scope | None
    refusal: str = ""

    def likely(self) -> pd.DataFrame:
        """Earliest first."""
        assert self.scope is not None
        responses = self.scope.estimated_responses
        return responses[responses["estimate"] == "likely"].sort_values("time", kind="stable")

    def span(self) -> tuple[float, float] | None:
        """From the first likely response to the last."""
        times = [] if self.scope is None else self.likely()["time"].dropna().tolist()
        return (times[0].timestamp(), times[-1].timestamp()) if times else None


def estimate(capture: Capture) -> Estimate | None:
    if capture._log is None:
        return None
    try:
        return Estimate(scope(capture._log, capture, columns=capture._columns))
    except BadInput as error:
        return Estimate(None, str(error))
