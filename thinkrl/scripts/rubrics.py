"""`thinkrl rubrics`."""

from enum import StrEnum
from typing import Annotated

import typer

import thinkrl
from thinkrl.scripts import judge_flags as flags
from thinkrl.scripts.shared import show


class Method(StrEnum):
    """Which rewards `rubrics` adds."""

    EXPLICIT = "explicit"
    IMPLICIT = "implicit"
    BOTH = "both"
    NONE = "none"


def command(
    model: flags.Model,
    overrides: flags.Overrides = None,
    data: flags.Data = None,
    out: flags.Out = None,
    url: flags.Url = None,
    api_key_env: flags.KeyName = None,
    method: Annotated[Method, typer.Option(help="none writes rubrics only.")] = Method.BOTH,
    rubric: Annotated[str | None, typer.Option(help="generate, general or toxicity.")] = None,
    rubric_column: Annotated[str | None, typer.Option(help="Each row's own rubric.")] = None,
    prompt_column: flags.PromptColumn = None,
    completion_column: flags.CompletionColumn = "completion",
    reference_column: Annotated[str | None, typer.Option(help="The label or reference.")] = None,
    split: flags.Split = None,
    subset: flags.Subset = None,
    limit: flags.Limit = None,
    encoding: flags.Encoding = None,
    delimiter: flags.Delimiter = None,
    header_line: flags.HeaderLine = None,
    test_connection: Annotated[
        bool, typer.Option("--test-connection", help="Ask the judge one question, and stop.")
    ] = False,
) -> None:
    """Add rubrics and rubric rewards to a data set. Run it again to resume."""
    keys = {"model": model, "url": url, "api_key_env": api_key_env, "rubric": rubric}
    keys |= {"rubric_column": rubric_column, "reference_column": reference_column}
    judge = flags.judge_keys(keys, overrides)
    if test_connection:
        from thinkrl.rewards.judging.label_rows import try_judge

        try_judge(judge)
        show(f"{model} replied, and its reply was readable.")
        return
    form = {"encoding": encoding, "delimiter": delimiter, "header_line": header_line}
    source, out = flags.source_and_out(data, out, split=split, subset=subset, limit=limit, **form)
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
