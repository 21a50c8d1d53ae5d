"""Feature sources: whatever turns utterances into frames."""
