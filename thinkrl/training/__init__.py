"""From a config to a finished run. What users call is exported by `thinkrl` itself."""
