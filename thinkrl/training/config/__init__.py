"""From YAML, a dict and overrides to a validated `Config`."""
