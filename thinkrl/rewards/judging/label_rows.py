"""`thinkrl.rubrics` and `thinkrl.pairs`: from a data set to its rows as a judge labels them."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from rich.progress import track

from thinkrl.data.config import DataSource
from thinkrl.data.readers.sources import read_rows
from thinkrl.data.records import Row
from thinkrl.integration.chat.client import ChatError
from thinkrl.rewards.base import Failure
from thinkrl.rewards.judging import augmenting, pairing, prompts, tables
from thinkrl.rewards.judging.base import Case, Judge
from thinkrl.rewards.judging.config import JudgeConfig
from thinkrl.rewards.judging.grader import Grader, GraderConfig
from thinkrl.utils.errors import InputError, ThinkRLError, suggest
from thinkrl.utils.logging import console, logger

T = TypeVar("T")
R = TypeVar("R")

_METHODS: dict[str, tuple[str, ...]] = {
    "explicit": ("explicit",),
    "implicit": ("implicit",),
    "both": ("explicit", "implicit"),
    "none": (),
}


def rubrics(
    data: str | Path | Mapping[str, Any],
    judge: Mapping[str, Any],
    *,
    out: str | Path,
    method: str = "both",
    prompt_column: str | None = None,
    completion_column: str = "completion",
) -> dict[str, int]:
    """Do the work of `thinkrl.rubrics`."""
    if method not in _METHODS:
        raise InputError(f"There is no method '{method}'. {suggest(method, _METHODS)}")
    out = Path(out).expanduser()
    rows = _read(data, out)
    config = GraderConfig.parse({"cache": _cache_of(out), **judge})
    grader = Grader(config, config.open())
    column = completion_column if _METHODS[method] else None
    entries = [augmenting.read_entry(row, grader, prompt_column, column) for row in rows]
    label = partial(augmenting.augment, grader, _METHODS[method])
    with _asking(grader.judge):
        records = _in_parts(label, entries, config, "rows")
        tables.write_output(out, records)
    reasons = [reason for record in records if (reason := record["reward_failure"])]
    _finish(out, config.cache, reasons)
    return {"rows": len(rows), "failed": len(reasons)}


def pairs(
    data: str | Path | Mapping[str, Any],
    judge: Mapping[str, Any],
    *,
    out: str | Path,
    criteria: str | None = None,
    prompt_column: str | None = None,
    completion_column: str = "completion",
) -> dict[str, int]:
    """Do the work of `thinkrl.pairs`."""
    out = Path(out).expanduser()
    matches = pairing.find_matches(_read(data, out), prompt_column, completion_column)
    if not matches:
        raise InputError(
            "No prompt has two different completions. Use 'thinkrl generate -n 4 --out'."
        )
    config = JudgeConfig.parse({"cache": _cache_of(out), **judge})
    with _asking(config.open()) as opened:
        label = partial(pairing.judge_matches, opened, criteria or prompts.DEFAULT_CRITERIA)
        results = _in_parts(label, matches, config, "pairs")
        source = {"labelled_by": f"model:{config.model}"}
        kept = [result | source for result in results if isinstance(result, dict)]
        reasons = [result.reason for result in results if isinstance(result, Failure)]
        counts = {"pairs": len(results), "kept": len(kept)}
        counts |= {"tied": results.count(None), "failed": len(reasons)}
        if not kept:
            cause = f"First failure: {reasons[0]}." if reasons else "Use a stronger judge."
            raise ThinkRLError(f"Nothing to write: {describe_pairs(counts)}. {cause}")
        tables.write_output(out, kept)
    _finish(out, config.cache, reasons)
    return counts


def describe_pairs(counts: Mapping[str, int]) -> str:
    """Put what `pairs` returns into words."""
    return (
        f"{counts['kept']} of {counts['pairs']} pairs kept, {counts['tied']} tied or changed with "
        f"the order, {counts['failed']} failed"
    )


def try_judge(judge: Mapping[str, Any]) -> None:
    """Ask one question, past any cache, and raise an `InputError` unless the reply is readable."""
    with _asking(GraderConfig.parse({**judge, "cache": None}).open()):
        pass


def _cache_of(out: Path) -> Path:
    return out.with_name(f"{out.name}.cache")


def _read(data: str | Path | Mapping[str, Any], out: Path) -> list[Row]:
    tables.check_output(out)
    source = dict(data) if isinstance(data, Mapping) else {"path": data}
    return list(read_rows(DataSource.parse(source, "--data"), "train", key="--data"))


@contextmanager
def _asking(judge: Judge) -> Iterator[Judge]:
    """Try the judge on one question first, and log what it used however the block ends."""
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
        logger.info(f"The judge used {judge.usage}.")


def _in_parts(
    label: Callable[[Sequence[T]], Iterable[R]], items: Sequence[T], config: JudgeConfig, unit: str
) -> list[R]:
    """Label enough items at a time to keep a server busy, and show the progress."""
    size, total = 2 * config.max_concurrent, len(items)
    results = (r for start in range(0, total, size) for r in label(items[start : start + size]))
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
