"""The flags of the commands that ask a judge about a data set."""

from pathlib import Path
from typing import Annotated, Any

import typer

from thinkrl.config.files import read_config
from thinkrl.scripts.shared import overrides_like
from thinkrl.utils.errors import InputError

Overrides = Annotated[list[str] | None, overrides_like("timeout=300", "The judge's other keys")]
Model = Annotated[str, typer.Option("--model", "-m", help="The judge. Local, without --url.")]
Url = Annotated[str | None, typer.Option(help="An OpenAI-compatible server, up to its /v1.")]
KeyName = Annotated[str | None, typer.Option(help="The variable that holds the server's key.")]
Data = Annotated[str | None, typer.Option(help="A file, a folder or a hub id.")]
Out = Annotated[Path | None, typer.Option(help="A new .parquet, .json or .jsonl file.")]
Split = Annotated[str | None, typer.Option(help="Of a folder or hub data set.")]
Subset = Annotated[str | None, typer.Option(help="Of a hub data set.")]
Limit = Annotated[int | None, typer.Option(min=1, help="Read only this many rows.")]
Encoding = Annotated[str | None, typer.Option(help="Of a file that is not Unicode, such as gbk.")]
Delimiter = Annotated[str | None, typer.Option(help="Of a table, if the wrong one is found.")]
HeaderLine = Annotated[int | None, typer.Option(min=1, help="The line of a table's column names.")]
PromptColumn = Annotated[str | None, typer.Option(help="The prompt, if its name is unusual.")]
CompletionColumn = Annotated[str, typer.Option(help="The completion that is judged.")]


def judge_keys(flags: dict[str, str | None], overrides: list[str] | None) -> dict[str, Any]:
    """Return the judge's config, from the flags that were given and the overrides."""
    return read_config({k: v for k, v in flags.items() if v is not None}, overrides or ())


def source_and_out(data: str | None, out: Path | None, **keys: Any) -> tuple[dict[str, Any], Path]:
    """Return the rows, as `data.train` would name them, and the output. Both are required."""
    if data is None or out is None:
        raise InputError("Name the rows with --data, and a new file with --out.")
    return {"path": data, **keys}, out
