"""The `rubrics` and `pairs` commands. Each imports what it needs, so that --help is instant."""

import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from rich.progress import track

from thinkrl.training.config.files import read_config
from thinkrl.utils.errors import InputError, ThinkRLError
from thinkrl.utils.logging import console, logger, printable

if TYPE_CHECKING:
    from thinkrl.data.records import Row
    from thinkrl.rewards.judging.base import Judge

T = TypeVar("T")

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
    from thinkrl.rewards.judging import augmenting, tables
    from thinkrl.rewards.judging.grader import Grader, GraderConfig

    flags = {"model": model, "url": url, "api_key_env": api_key_env, "rubric": rubric}
    flags |= {"rubric_column": rubric_column, "reference_column": reference_column}
    if test_connection:
        with _asking(GraderConfig.parse({**_values(flags, options), "cache": None}).open()):
            _show(f"{model} answered, and its reply was readable.")
        return
    form = {"encoding": encoding, "delimiter": delimiter, "header_line": header_line}
    rows, out = _read(data, out, split=split, subset=subset, limit=limit, **form)
    grader = Grader(GraderConfig.parse({"cache": _cache_of(out), **_values(flags, options)}))
    methods = {Method.BOTH: ("explicit", "implicit"), Method.NONE: ()}.get(method, (method,))
    answers = completion_column if methods else None
    entries = [augmenting.read_entry(row, grader, prompt_column, answers) for row in rows]
    with _asking(grader.judge):
        records = _collect(augmenting.augment(entries, grader, methods), len(rows), "rows")
        tables.write_output(out, records)
        reasons = [reason for record in records if (reason := record["reward_failure"])]
        done = len(rows) - len(reasons)
        verb = "scored" if methods else "have a rubric"
        _show(f"Wrote {out}: {done} of {len(rows)} rows {verb}, model-labelled by {model}.")
        _finish(out, grader.config.cache, reasons)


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
    from thinkrl.rewards.base import Failure
    from thinkrl.rewards.judging import pairing, prompts, tables
    from thinkrl.rewards.judging.config import JudgeConfig

    form = {"encoding": encoding, "delimiter": delimiter, "header_line": header_line}
    rows, out = _read(data, out, split=split, subset=subset, limit=limit, **form)
    matches = pairing.find_matches(rows, prompt_column, completion_column)
    if not matches:
        raise InputError("No prompt has two different answers. Use 'thinkrl generate -n 4 --out'.")
    flags = {"model": model, "url": url, "api_key_env": api_key_env}
    config = JudgeConfig.parse({"cache": _cache_of(out), **_values(flags, options)})
    with _asking(config.open()) as judge:
        criteria = criteria or prompts.DEFAULT_CRITERIA
        judged = pairing.judge_matches(matches, judge, criteria, 2 * config.max_concurrent)
        results = _collect(judged, len(matches), "pairs")
        kept = [{**r, "labelled_by": f"model:{model}"} for r in results if isinstance(r, dict)]
        reasons = [result.reason for result in results if isinstance(result, Failure)]
        counts = (
            f"{len(kept)} of {len(results)} pairs kept, {results.count(None)} tied or changed with "
            f"the order, {len(reasons)} failed"
        )
        if not kept:
            cause = f"First failure: {reasons[0]}." if reasons else "Use a stronger judge."
            raise ThinkRLError(f"Nothing to write: {counts}. {cause}")
        tables.write_output(out, kept)
        _show(f"Wrote {out}: {counts}; model-labelled by {model}.")
        _finish(out, config.cache, reasons)


def _show(text: str) -> None:
    print(printable(text), flush=True)


def _values(flags: dict[str, str | None], options: list[str] | None) -> dict[str, Any]:
    return read_config({k: v for k, v in flags.items() if v is not None}, options or ())


def _cache_of(out: Path) -> Path:
    return out.with_name(f"{out.name}.cache")


def _read(data: str | None, out: Path | None, **keys: Any) -> tuple[list["Row"], Path]:
    from thinkrl.data.config import DataSource
    from thinkrl.data.readers import read_rows
    from thinkrl.rewards.judging.tables import check_output

    if data is None or out is None:
        raise InputError("Name the rows with --data, and a new file with --out.")
    check_output(out)
    try:
        rows = list(read_rows(DataSource.parse({"path": data, **keys}, "data.train"), "train"))
    except InputError as error:
        # The readers word their advice for a config.
        message = re.sub(r"data\.train\b(?:\.(\w+))?", _as_flag, str(error))
        raise InputError(message) from error
    check_output(out, rows)
    return rows, out


def _as_flag(key: re.Match[str]) -> str:
    return f"--{(key[1] or 'data').replace('_', '-')}"


@contextmanager
def _asking(judge: "Judge") -> Iterator["Judge"]:
    """Try the judge on one question first, and show what it used however the block ends."""
    from thinkrl.integration.chat_client import ChatError
    from thinkrl.rewards.base import Failure
    from thinkrl.rewards.judging import prompts
    from thinkrl.rewards.judging.base import Case

    question = prompts.ask_for_rating(Case("What is 2 + 2?", "4"), prompts.DEFAULT_CRITERIA)
    try:
        try:
            (reply,) = judge.ask([question], prompts.RATING_FORM)
        except ChatError as error:
            reply = Failure(str(error))
        if isinstance(reply, Failure):
            raise InputError(f"The connection test failed: {reply.reason}.")
        yield judge
    except ChatError as error:
        raise ThinkRLError(f"Stopped: {error}. Run the same command again to go on.") from error
    except KeyboardInterrupt:
        logger.info(
            "Stopping once the calls in flight have ended, so that their replies are kept. "
            "Run the same command again to go on."
        )
        raise
    finally:
        judge.close()
        _show(f"The judge used {judge.usage}.")


def _collect(results: Iterable[T], total: int, unit: str) -> list[T]:
    if console.is_terminal:
        return list(track(results, f"Judging {total} {unit}", total, console=console))
    collected = []
    for result in results:
        collected.append(result)
        if len(collected) % max(total // 10, 16) == 0:
            logger.info(f"Judged {len(collected)} of {total} {unit}.")
    return collected


def _finish(out: Path, cache: Path | None, reasons: list[str]) -> None:
    """Remove the output's own cache, unless it would spare calls in a second try."""
    if reasons:
        advice = f" To ask only those again, give a new --out and cache={cache}" if cache else ""
        logger.warning(f"{len(reasons)} failed. The first: {reasons[0]}.{advice}")
    elif cache == _cache_of(out):
        shutil.rmtree(_cache_of(out), ignore_errors=True)
