"""The networks that a model can have as its parts. None knows of another."""
