"""The generated data sets behind `builtin:NAME`."""
