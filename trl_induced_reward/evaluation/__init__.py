"""Metrics, comparisons and reports."""

from .bootstrap import paired_bootstrap
from .ibleu import IBLEU
from .metrics import generation_metrics

__all__ = ["IBLEU", "generation_metrics", "paired_bootstrap"]
