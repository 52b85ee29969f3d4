"""Scoring rows that already hold a completion."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from thinkrl.config.settings import Settings
from thinkrl.data.chat.messages import normal_messages
from thinkrl.data.columns import PROMPT_COLUMNS, check_text_or_messages
from thinkrl.data.config import DataConfig
from thinkrl.data.readers.layouts import standardised
from thinkrl.data.readers.sources import read_sources
from thinkrl.data.readers.turns import as_turns
from thinkrl.data.records import Episode, Message, Row, Trace
from thinkrl.data.server_prompts import MessageRenderer
from thinkrl.data.split_record import row_digest
from thinkrl.rewards.config import RewardConfig
from thinkrl.rewards.weighted import WeightedRewards
from thinkrl.utils.digests import digest_of_job
from thinkrl.utils.errors import InputError, blaming
from thinkrl.utils.output import PartialRows

_ROWS_AT_A_TIME = 256
_ADDED = ("reward", "reward_outcome", "reward_failure")


class ScoreConfig(Settings):
    """The sections of a config that scoring reads. The rows are those of `data.eval`."""

    data: DataConfig
    rewards: tuple[RewardConfig]


def score_file(values: Mapping[str, Any], out: Path) -> list[dict[str, Any]]:
    """Write each row with its score to a new file, in order, and return the columns added to each.

    Rows that an interrupted call has scored are not scored again.

    Raises:
        InputError: `out` cannot be made, the data are broken, or no row could be scored at all.
    """
    config = ScoreConfig.parse(values)
    if config.data.eval is None or config.data.is_eval_auto:
        raise InputError("There are no rows to score. Name them with --data.")
    rows = list(read_sources(config.data.eval_sources, "eval", as_saved=True))
    # There are real completions to try it on, and each failure is written down with its row.
    reward = config.rewards[0].model_copy(update={"rehearse": False})
    with (
        PartialRows(out).claim() as written,
        closing(WeightedRewards([reward], max_failure_rate=1)) as rewards,
    ):
        renderer = _CompletionRenderer(config.data)
        episodes = [_episode(row, renderer, rewards) for row in rows]
        if all(isinstance(episode, str) for episode in episodes):
            raise InputError(str(episodes[0]))
        rewards.finish_checks()
        settings = {"data": config.data.model_dump(mode="json"), "reward": reward.model_dump()}
        done = written.resume(digest_of_job(settings, map(row_digest, rows)))
        results = [{k: line[k] for k in _ADDED if k in line} for line in done]
        for start in range(len(done), len(rows), _ROWS_AT_A_TIME):
            part = slice(start, start + _ROWS_AT_A_TIME)
            added = list(_results(episodes[part], rewards))
            own = ({k: v for k, v in r.columns.items() if k not in _ADDED} for r in rows[part])
            written.add(columns | scores for columns, scores in zip(own, added, strict=True))
            results += added
        written.finish()
    return results


class _CompletionRenderer(MessageRenderer):
    ignores_images = True

    def find_prompt(self, columns: Mapping[str, Any]) -> str | list[Message]:
        """Many rewards read no prompt, so a row need not have one."""
        has_prompt = self.config.prompt_template or columns.keys() & set(PROMPT_COLUMNS)
        return super().find_prompt(columns) if has_prompt else ""


def _episode(row: Row, renderer: MessageRenderer, rewards: WeightedRewards) -> Episode | str:
    """Return the row as an episode, or the reason why it cannot be scored."""
    try:
        task = renderer(standardised(row))
        completion = _completion(task.row)
        rewards.check(task)
    except InputError as error:
        return str(error)
    columns = task.row.columns
    ids = tuple(given) if isinstance(given := columns.get("completion_ids"), list) else ()
    is_cut_off = columns.get("status") == "truncated"
    trace = Trace(ids, (True,) * len(ids), finish_reason="length" if is_cut_off else "stop_token")
    return Episode(task, (*task.messages, *completion), (trace,))


def _completion(row: Row) -> list[Message]:
    if "completion" not in row.columns:
        raise InputError(
            f"{row.place}: no 'completion' among: {', '.join(row.columns)}. "
            "Name yours with data.columns.completion=NAME."
        )
    completion = row.columns["completion"]
    if isinstance(completion, str):
        return [{"role": "assistant", "content": completion}]
    with blaming(row.place):
        check_text_or_messages(completion, "completion")
        return normal_messages(as_turns(completion))


def _results(
    episodes: Sequence[Episode | str], rewards: WeightedRewards
) -> Iterator[dict[str, Any]]:
    groups = [[episode] for episode in episodes if isinstance(episode, Episode)]
    scored = iter(rewards.score(groups) if groups else ())
    for episode in episodes:
        if isinstance(episode, str):
            yield {"reward": None, "reward_failure": episode}
            continue
        (result,) = next(scored)
        added: dict[str, Any] = {"reward": result.reward}
        if result.outcomes:
            (added["reward_outcome"],) = result.outcomes.values()
        if result.failures:
            (added["reward_failure"],) = result.failures.values()
        yield added
