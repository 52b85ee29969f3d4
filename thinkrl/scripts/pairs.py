"""`thinkrl pairs`."""

from typing import Annotated

import typer

import thinkrl
from thinkrl.scripts import judge_flags as flags
from thinkrl.scripts.shared import show


def command(
    model: flags.Model,
    overrides: flags.Overrides = None,
    data: flags.Data = None,
    out: flags.Out = None,
    url: flags.Url = None,
    api_key_env: flags.KeyName = None,
    criteria: Annotated[str | None, typer.Option(help="What to judge a completion by.")] = None,
    prompt_column: flags.PromptColumn = None,
    completion_column: flags.CompletionColumn = "completion",
    split: flags.Split = None,
    subset: flags.Subset = None,
    limit: flags.Limit = None,
    encoding: flags.Encoding = None,
    delimiter: flags.Delimiter = None,
    header_line: flags.HeaderLine = None,
) -> None:
    """Turn several samples per prompt into preference pairs for DPO, judged in both orders."""
    from thinkrl.rewards.judging.label_rows import describe_pairs

    form = {"encoding": encoding, "delimiter": delimiter, "header_line": header_line}
    source, out = flags.source_and_out(data, out, split=split, subset=subset, limit=limit, **form)
    counts = thinkrl.pairs(
        source,
        flags.judge_keys({"model": model, "url": url, "api_key_env": api_key_env}, overrides),
        out=out,
        criteria=criteria,
        prompt_column=prompt_column,
        completion_column=completion_column,
    )
    show(f"Wrote {out}: {describe_pairs(counts)}; model-labelled by {model}.")
