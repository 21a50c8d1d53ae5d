"""Readers of folder layouts and manifests. Each gives a `Listing`."""
