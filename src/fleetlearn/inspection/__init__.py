"""What a trace, map or data set holds, as fleetlearn reads it."""

from fleetlearn.inspection.findings import Findings
from fleetlearn.inspection.survey import inspect

__all__ = ["Findings", "inspect"]
