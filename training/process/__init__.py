"""This process: its device, its signals and its place among the ranks."""
