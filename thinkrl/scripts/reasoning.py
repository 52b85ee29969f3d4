"""The `reason` and `label-steps` commands."""

import time
from pathlib import Path
from typing import Annotated

import typer

from thinkrl.training.config.files import read_config
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import printable

ConfigFile = Annotated[Path, typer.Option("--config", "-c", help="A YAML config.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Changes, such as search.budget=500."),
]


def reason(
    config: ConfigFile,
    overrides: Overrides = None,
    prompt: Annotated[
        list[str] | None, typer.Option("--prompt", "-p", help="A question. May be repeated.")
    ] = None,
    data: Annotated[str | None, typer.Option(help="The problems. It sets data.eval.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="A new folder. By default, runs/reason-DATE-TIME.")
    ] = None,
) -> None:
    """Search for answers at inference time, and write the search trees as a page."""
    if prompt and data:
        raise InputError("Give either questions with --prompt, or a data set with --data.")
    values = read_config(config, {"data.eval": data} if data else {})
    if data:
        # The config's limit was meant for its own rows.
        values["data"].pop("eval_rows", None)
    values = read_config(values, overrides or ())
    out = (out or Path("runs", time.strftime("reason-%Y%m%d-%H%M%S"))).expanduser()
    from thinkrl.training.commands import reason as reasoning

    summary = reasoning.reason(values, out, prompt or ())
    lines = []
    for line in summary["lines"]:
        answer = "none was found" if line["answer"] is None else line["answer"]
        lines += [f"> {line['prompt']}", line["solution"].strip(), f"Answer: {answer}", ""]
    name = summary["settings"]["search"]["name"]
    lines.append(f"{name} on {summary['rows']} problems, with 95% intervals")
    lines += [f"  {k:<20}{text}" for k, text in reasoning.describe_figures(summary).items()]
    print(printable("\n".join([*lines, f"Open {out / reasoning.PAGE} to explore the search."])))


def label_steps(
    config: ConfigFile,
    out: Annotated[Path, typer.Option(help="Write JSON Lines to this new file.")],
    overrides: Overrides = None,
    data: Annotated[str | None, typer.Option(help="The problems. It sets data.train.")] = None,
) -> None:
    """Label steps by how often the model gets from them to the gold. Run it again to go on."""
    values = read_config(read_config(config, {"data.train": data} if data else {}), overrides or ())
    from thinkrl.training.commands import label_steps as labelling

    tally = labelling.label_steps(values, out.expanduser())
    print(
        printable(
            f"Wrote {tally.rows} model-labelled solutions of {tally.problems} problems to {out}"
        )
    )
    if tally.labels:
        print(
            f"{tally.labels} steps have a label, from {tally.rollouts} rollouts and {tally.tokens} "
            f"tokens: {tally.rollouts / tally.labels:.1f} rollouts per label."
        )
    else:
        print("No step has a label: the model solved these problems always, or never.")
