"""What a command's summary records, so that the command can be repeated from it."""

from collections.abc import Mapping
from datetime import date
from importlib.metadata import version
from typing import Any

from thinkrl import __version__
from thinkrl.evaluation.estimates import CONFIDENCE, NUM_RESAMPLES
from thinkrl.training.commands.shared import CommandConfig


def recorded_settings(config: CommandConfig) -> dict[str, Any]:
    """Return the config with its defaults, which a later release or another day might change."""
    settings = config.model_dump(mode="json", fallback=repr)
    data = settings["data"]
    data["template_date"] = data["template_date"] or date.today().isoformat()
    if (
        "eval_rows" not in config.data.model_fields_set
        and (data["eval"] or {}).get("path") != "auto"
    ):
        # Once set, it would limit a named data set.
        del data["eval_rows"]
    return settings


def provenance(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the last keys of a summary: how its figures came about."""
    libraries = {name: version(name) for name in ("torch", "transformers", "math-verify")}
    return {
        "interval": {"confidence": CONFIDENCE, "resamples": NUM_RESAMPLES},
        "settings": settings,
        "library_versions": {"thinkrl": __version__, **libraries},
    }
