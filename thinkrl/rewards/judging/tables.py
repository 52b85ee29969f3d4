"""The rows that the judging commands read, and the files that they write."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from thinkrl.data.columns import PROMPT_COLUMNS, check_text_or_messages, prompt_in
from thinkrl.data.readers.layouts import without_aliases
from thinkrl.rewards.judging.base import Text, read_column
from thinkrl.utils.errors import InputError
from thinkrl.utils.files import flush_to_disk, make_folders_above
from thinkrl.utils.row_files import check_format, encode_rows

Record = dict[str, Any]


def read_prompt(columns: Mapping[str, Any], name: str | None) -> Text:
    """Return the prompt from the column `name`, or as training would find it, or from `text`."""
    name = name or next((n for n in (*PROMPT_COLUMNS, "text") if n in columns), None)
    if name is None:
        raise InputError(
            f"no prompt column among: {', '.join(columns)}. Name yours with --prompt-column."
        )
    read_column(columns, name)  # It explains a column that is missing or empty.
    return prompt_in(columns, name)


def read_completion(columns: Mapping[str, Any], name: str) -> Text:
    """Return the completion to judge. An empty text counts, and so does a predicted label."""
    if name not in columns:
        raise InputError(
            f"there is no column '{name}' with a completion to judge. Name yours with "
            "--completion-column, or sample completions first with 'thinkrl generate --out'."
        )
    completion = columns[name]
    if isinstance(completion, str | int | float):
        return str(completion)
    return check_text_or_messages(completion, name)


def check_output(path: Path) -> None:
    """Refuse an output that exists or could not be written, before any call is paid for."""
    check_format(path)
    if os.path.lexists(path):
        raise InputError(f"--out: {path} exists, and is never overwritten. Choose another name.")
    make_folders_above(path)
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"--out: {path.parent} must be a folder that you can write to.")


def write_output(path: Path, records: Sequence[Record]) -> None:
    """Write a new file, whole or not at all, in the format that its name ends in."""
    content = encode_rows([without_aliases(record) for record in records], path)
    staging = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        staging.write_bytes(content)
        flush_to_disk(staging)
        # Another run may have finished under this name in the meantime.
        check_output(path)
        staging.rename(path)
    finally:
        staging.unlink(missing_ok=True)
