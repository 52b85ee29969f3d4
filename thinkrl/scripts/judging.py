"""The `rubrics` and `pairs` commands."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import thinkrl
from thinkrl.config.files import read_config
from thinkrl.scripts.shared import show
from thinkrl.utils.errors import InputError

Options = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="The judge's other keys, such as timeout=300."),
]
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
CompletionColumn = Annotated[str, typer.Option(help="The answer that is judged.")]


class Method(StrEnum):
    """Which rewards `rubrics` adds."""

    EXPLICIT = "explicit"
    IMPLICIT = "implicit"
    BOTH = "both"
    NONE = "none"


def rubrics(
    model: Model,
    options: Options = None,
    data: Data = None,
    out: Out = None,
    url: Url = None,
    api_key_env: KeyName = None,
    method: Annotated[Method, typer.Option(help="none writes rubrics only.")] = Method.BOTH,
    rubric: Annotated[str | None, typer.Option(help="generate, general or toxicity.")] = None,
    rubric_column: Annotated[str | None, typer.Option(help="Each row's own rubric.")] = None,
    prompt_column: PromptColumn = None,
    completion_column: CompletionColumn = "completion",
    reference_column: Annotated[str | None, typer.Option(help="The label or reference.")] = None,
    split: Split = None,
    subset: Subset = None,
    limit: Limit = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    header_line: HeaderLine = None,
    test_connection: Annotated[
        bool, typer.Option("--test-connection", help="Ask the judge one question, and stop.")
    ] = False,
) -> None:
    """Add rubrics and rubric rewards to a data set. Run it again to go on after a break."""
    flags = {"model": model, "url": url, "api_key_env": api_key_env, "rubric": rubric}
    flags |= {"rubric_column": rubric_column, "reference_column": reference_column}
    judge = _judge(flags, options)
    if test_connection:
        from thinkrl.rewards.judging.label_rows import try_judge

        try_judge(judge)
        show(f"{model} answered, and its reply was readable.")
        return
    form = {"encoding": encoding, "delimiter": delimiter, "header_line": header_line}
    source, out = _files(data, out, split=split, subset=subset, limit=limit, **form)
    counts = thinkrl.rubrics(
        source,
        judge,
        out=out,
        method=method.value,
        prompt_column=prompt_column,
        completion_column=completion_column,
    )
    done = f"{counts['rows'] - counts['failed']} of {counts['rows']} rows"
    verb = "have a rubric" if method == Method.NONE else "scored"
    show(f"Wrote {out}: {done} {verb}, model-labelled by {model}.")


def pairs(
    model: Model,
    options: Options = None,
    data: Data = None,
    out: Out = None,
    url: Url = None,
    api_key_env: KeyName = None,
    criteria: Annotated[str | None, typer.Option(help="What to judge an answer by.")] = None,
    prompt_column: PromptColumn = None,
    completion_column: CompletionColumn = "completion",
    split: Split = None,
    subset: Subset = None,
    limit: Limit = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    header_line: HeaderLine = None,
) -> None:
    """Turn several samples per prompt into preference pairs for DPO, judged in both orders."""
    from thinkrl.rewards.judging.label_rows import describe_pairs

    form = {"encoding": encoding, "delimiter": delimiter, "header_line": header_line}
    source, out = _files(data, out, split=split, subset=subset, limit=limit, **form)
    counts = thinkrl.pairs(
        source,
        _judge({"model": model, "url": url, "api_key_env": api_key_env}, options),
        out=out,
        criteria=criteria,
        prompt_column=prompt_column,
        completion_column=completion_column,
    )
    show(f"Wrote {out}: {describe_pairs(counts)}; model-labelled by {model}.")


def _judge(flags: dict[str, str | None], options: list[str] | None) -> dict[str, Any]:
    return read_config({k: v for k, v in flags.items() if v is not None}, options or ())


def _files(data: str | None, out: Path | None, **keys: Any) -> tuple[dict[str, Any], Path]:
    if data is None or out is None:
        raise InputError("Name the rows with --data, and a new file with --out.")
    return {"path": data, **keys}, out
