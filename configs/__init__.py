"""The typed schema with its defaults, and one YAML file per recipe."""
