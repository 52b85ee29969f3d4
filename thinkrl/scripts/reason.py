"""`thinkrl reason`."""

from pathlib import Path
from typing import Annotated

import typer

import thinkrl
from thinkrl.scripts.shared import ConfigOrRun, folder_or_dated, overrides_like, show


def command(
    config: ConfigOrRun,
    overrides: Annotated[list[str] | None, overrides_like("search.budget=500")] = None,
    prompt: Annotated[
        list[str] | None, typer.Option("--prompt", "-p", help="A question. May be repeated.")
    ] = None,
    data: Annotated[str | None, typer.Option(help="The problems. It sets data.eval.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="A new folder. By default, runs/reason-DATE-TIME.")
    ] = None,
) -> None:
    """Search for solutions at inference time, and write the search trees as a page."""
    out = folder_or_dated(out, "reason")
    summary = thinkrl.reason(config, overrides or (), out=out, prompts=prompt or (), data=data)
    from thinkrl.evaluation.folder import PAGE
    from thinkrl.reasoning.reason import describe_figures

    lines = []
    for line in summary["lines"]:
        answer = "none was found" if line["answer"] is None else line["answer"]
        lines += [f"> {line['prompt']}", line["solution"].strip(), f"Answer: {answer}", ""]
    name = summary["settings"]["search"]["name"]
    lines.append(f"{name} on {summary['rows']} problems, with 95% intervals")
    lines += [f"  {k:<20}{text}" for k, text in describe_figures(summary).items()]
    show("\n".join([*lines, f"Open {out / PAGE} to explore the search."]))
