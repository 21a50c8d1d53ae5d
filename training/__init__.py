"""The loop, optimisation, checkpoints and ranks."""
