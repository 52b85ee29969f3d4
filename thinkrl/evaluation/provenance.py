"""What a command's summary records, so that the command can be repeated from it."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from thinkrl.evaluation.estimates import CONFIDENCE, NUM_RESAMPLES
from thinkrl.utils.version import __version__


def provenance(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the last keys of a summary: how its figures came about."""
    libraries = {name: version(name) for name in ("torch", "transformers", "math-verify")}
    return {
        "interval": {"confidence": CONFIDENCE, "resamples": NUM_RESAMPLES},
        "settings": settings,
        "library_versions": {"thinkrl": __version__, **libraries},
    }
