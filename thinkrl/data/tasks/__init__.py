"""The generated data sets behind `builtin:NAME`. Each takes a split, "train" or "eval"."""
