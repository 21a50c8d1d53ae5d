"""Files, locks and cores."""
