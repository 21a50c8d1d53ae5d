"""Held-out scores, probes and figures. Returns values and records nothing."""
