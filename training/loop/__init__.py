"""The loop over steps and stages, and what it keeps track of."""
