"""Measurements behind docs/performance.md and docs/quality.md. Run each with `python -m`."""
