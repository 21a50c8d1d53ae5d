"""The run folder, the console and the trackers that mirror them."""
