"""Tying a saved adapter to the weights that it was trained on. peft records only their name."""

import json
from pathlib import Path

from thinkrl.models.loading.fingerprint import local_folder, weights_fingerprint
from thinkrl.models.loading.pretrained_config import read_adapter_config
from thinkrl.models.loading.source import ModelSource
from thinkrl.utils.errors import InputError

_FILE = "base_fingerprint.json"


def record_base(adapter_dir: Path, source: ModelSource, fingerprint: str | None = None) -> None:
    """Write the fingerprint of an adapter's base beside it.

    `fingerprint` is that of the run's model when it was loaded, as its files may have been replaced
    since. A critic's adapter may have another base than `source`.
    """
    base = read_adapter_config(adapter_dir).get("base_model_name_or_path") or source.location
    is_own = base == source.location
    if not (is_own and fingerprint):
        revision = source.settings.revision if is_own else None
        fingerprint = weights_fingerprint(local_folder(base, revision))
    if fingerprint is not None:
        (adapter_dir / _FILE).write_text(json.dumps({"weights": fingerprint}), encoding="utf-8")


def check_base(source: ModelSource) -> None:
    """Refuse a saved adapter whose base, which has been loaded, is not the one that it recorded."""
    if source.adapter_dir is None or not (record := source.adapter_dir / _FILE).is_file():
        return
    try:
        expected = json.loads(record.read_bytes())["weights"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{record} is damaged. Restore it, or delete it.") from error
    if weights_fingerprint(local_folder(source.location, source.settings.revision)) != expected:
        raise InputError(
            f"{source.key}: the weights of '{source.location}' are not those that the adapter in "
            f"{source.adapter_dir} was trained on. Put that base model back, or name it in "
            "adapter_config.json, under base_model_name_or_path and, for the hub, revision. "
            f"To use the adapter on these weights all the same, delete {record}."
        )
