"""Keeping transformers' progress bars and needless reports out of a run's own output."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from logging import LogRecord

from transformers.utils import logging

_REPORTED_TENSOR = re.compile(r"^\S*?([^\s.]+)(?:\.weight)? *\|[^A-Z\n]*([A-Z]{5,})", re.MULTILINE)
_CHANGE_OF_HEAD = {("lm_head", "UNEXPECTED"), ("score", "MISSING")}


@contextmanager
def without_bars() -> Iterator[None]:
    """Hide the bars for loading and saving weights in the block. A download keeps its own."""
    earlier = logging.set_tqdm_hook(lambda _, args, options: logging.EmptyTqdm(*args, **options))
    try:
        yield
    finally:
        logging.set_tqdm_hook(earlier)


@contextmanager
def expecting_a_new_head() -> Iterator[None]:
    """Hide a load report that says only that a scalar head replaces a language model's."""

    def is_news(record: LogRecord) -> bool:
        reported = set(_REPORTED_TENSOR.findall(record.getMessage()))
        return not (reported and reported <= _CHANGE_OF_HEAD)

    source = logging.get_logger("transformers.modeling_utils")
    source.addFilter(is_news)
    try:
        yield
    finally:
        source.removeFilter(is_news)


def hide_kernel_advice() -> None:
    """Drop transformers' advice to install recurrent layers' kernels, which no CPU can run."""
    logging.get_logger("transformers.integrations.hub_kernels").addFilter(_is_not_kernel_advice)


def _is_not_kernel_advice(record: LogRecord) -> bool:
    return "falling back to its reference PyTorch implementation" not in record.getMessage()
