"""The advantage estimators that `algorithm.advantage` can name."""
