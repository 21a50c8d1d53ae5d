"""From the table of utterances to batches of windows."""
