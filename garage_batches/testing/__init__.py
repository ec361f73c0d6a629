"""Checks for your own tests, and the estimators as plain loops. None of this needs Hypothesis."""

from garage_batches.testing import reference
from garage_batches.testing.advantages import check_advantage_estimator
from garage_batches.testing.equality import assert_batches_equal

__all__ = ["assert_batches_equal", "check_advantage_estimator", "reference"]
