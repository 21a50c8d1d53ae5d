"""The runs in `log_dir` side by side: as rows, groups of seeds, tables and plots."""
