"""Sampling completions of real prompts, and checking whether a run could learn from them."""

import statistics
from collections import Counter
from collections.abc import Container, Iterator, Sequence

from thinkrl.data.batch import Batch
from thinkrl.data.records import Episode
from thinkrl.diagnostics.checking.result import Item, Status, verdict
from thinkrl.diagnostics.symptoms import FLAT_COMPLETIONS, MOST
from thinkrl.rollouts.metrics import errors_by_tool, is_flat
from thinkrl.training.schema import Config
from thinkrl.training.sources.base import BatchSource

Groups = Sequence[Sequence[Episode]]

_MIN_GROUPS = 8
_CUT_OFF_COMPLETIONS = 64
_FORK_CAUSES = {
    "history": "the agent sent other messages than it had sent and received",
    "rendering": "the template or the tokenizer wrote a reply otherwise than it was sampled",
}


def sample(source: BatchSource, config: Config) -> tuple[Batch, dict[str, float], Groups]:
    """Take a few groups from the starting model, and more while bad luck could explain them.

    Returns:
        The last step's batch and metrics, and the groups of all the steps.
    """
    groups: list[Sequence[Episode]] = []
    step = 0
    while True:
        step += 1
        batch, seen = source.next_batch(step)
        # Second tries, which had a hint, come after the groups that the model wrote unaided.
        retried = seen.metrics.get("rollout/second_tries", 0) * config.rollout.prompts_per_step
        groups += seen.groups[: len(seen.groups) - round(retried)]
        episodes = [episode for group in groups for episode in group]
        is_scored = any(episode.reward is not None for episode in episodes)
        if is_scored and config.teacher is None and not _num_varied(groups, config):
            needed = FLAT_COMPLETIONS
        else:
            is_cut = config.has_rewards and all(episode.out_of_tokens for episode in episodes)
            needed = _CUT_OFF_COMPLETIONS * is_cut
        if len(groups) >= _MIN_GROUPS and len(episodes) >= needed:
            return batch, seen.metrics, groups


def check_completions(groups: Groups, config: Config, ungradable: Container[str]) -> Iterator[Item]:
    """Yield the shares at a limit, the failures of tools and rewards, and the flat groups.

    `ungradable` has the places of the rows whose reference answer cannot be read.
    """
    episodes = [episode for group in groups for episode in group]
    yield _cut_off(episodes, config, is_varied=bool(_num_varied(groups, config)))
    if config.rollout.turn_taker:
        yield _out_of_turns(episodes, config)
        yield from check_tools(episodes)
    if config.rollout.agent is not None:
        yield _forks(episodes)
    if config.has_rewards:
        yield _failures(episodes, config, ungradable)
    if any(episode.reward is not None for episode in episodes):
        yield _variance(groups, config)


def _cut_off(episodes: Sequence[Episode], config: Config, *, is_varied: bool) -> Item:
    share = statistics.fmean(episode.out_of_tokens for episode in episodes)
    length = statistics.fmean(len(episode.completion_ids) for episode in episodes)
    text = (
        f"{share:.0%} of {len(episodes)} completions are cut off. They have {length:.0f} tokens on "
        f"average, and rollout.max_new_tokens is {config.rollout.max_new_tokens}."
    )
    if not config.has_rewards:
        return Item("cut off", "ok", f"{text}\nWithout a reward, they are trained on all the same.")
    advice = "Raise it, or set rollout.stop if the model never ends its turn."
    # Some tasks want no more than a token or two, and learn although no completion ever ends.
    is_hopeless = share == 1 and (
        not (is_varied or config.teacher) or config.algorithm.masks_truncated
    )
    return verdict("cut off", text, share <= MOST, "fault" if is_hopeless else "warning", advice)


def _out_of_turns(episodes: Sequence[Episode], config: Config) -> Item:
    share = statistics.fmean(episode.out_of_turns for episode in episodes)
    text = (
        f"{share:.0%} of {len(episodes)} episodes run out of turns, and rollout.max_turns is "
        f"{config.rollout.max_turns}."
    )
    if share <= MOST:
        return Item("out of turns", "ok", text)
    if config.algorithm.masks_truncated and all(e.truncated for e in episodes):
        return Item("out of turns", "fault", f"{text}\nRaise it: mask_truncated leaves all out.")
    advice = "Raise it, unless the environment is meant to go on until then."
    return Item("out of turns", "warning", f"{text}\n{advice}")


def _forks(episodes: Sequence[Episode]) -> Item:
    """Say where an agent's calls did not extend each other. That costs time, and is no fault."""
    forked = [episode for episode in episodes if "forks" in episode.notes]
    lines = [f"{len(forked)} of {len(episodes)} episodes fork into several traces."]
    for cause, meaning in _FORK_CAUSES.items():
        forks = [(e, fork) for e in forked for fork in e.notes["forks"] if fork["cause"] == cause]
        if forks:
            episode, first = forks[0]
            lines.append(
                f"{len(forks)} because {meaning}: first at call {first['call']} of "
                f"{episode.task.row.place}, after {first['tokens']} shared tokens."
            )
    return Item("forks", "ok", "\n".join(lines))


def check_tools(episodes: Sequence[Episode]) -> Iterator[Item]:
    """Yield how often each tool raised, if the environment has tools."""
    lines, is_failing = [], False
    for name, calls in errors_by_tool(episodes).items():
        errors = [error for error in calls if error is not None]
        first = f", first with {errors[0]}" if errors else ""
        counted = f"raised in {len(errors)} of {len(calls)} calls{first}"
        lines.append(f"'{name}' {counted if calls else 'was not called'}.")
        is_failing |= len(errors) > MOST * len(calls)
    if is_failing:
        lines.append("The model reads the error in place of a result. Fix the tool.")
    if lines:
        yield Item("tools", "warning" if is_failing else "ok", "\n".join(lines))


def _failures(episodes: Sequence[Episode], config: Config, ungradable: Container[str]) -> Item:
    counts = Counter(label for episode in episodes for label in episode.failures)
    num_scored = sum(episode.reward is not None for episode in episodes)
    lines = [f"{num_scored} of {len(episodes)} completions have a score."]
    for label, count in counts.items():
        first = next(episode for episode in episodes if label in episode.failures)
        reason = first.failures[label]
        lines.append(f"'{label}' failed on {count}, first on {first.task.row.place}: {reason}.")
    abstained = [e for e in episodes if e.reward is None and not e.failures]
    if abstained:
        lines.append(
            f"Every reward abstained on {len(abstained)}, first on {abstained[0].task.row.place}. "
            "Such completions are never trained on."
        )
    # As in a run: a share of the completions that a reward was asked about, and a row that is known
    # to lack its reference answer is not the reward's failure.
    gradable = [episode for episode in episodes if episode.task.row.place not in ungradable]
    blamed = Counter(label for episode in gradable for label in episode.failures)
    num_asked = {
        label: sum(entry.applies_to(episode.task) for episode in episodes)
        for label, entry in zip(episodes[0].rewards, config.rewards, strict=True)
    }
    rates = [count / num_asked.get(label, len(episodes)) for label, count in blamed.items()]
    ignored = config.train.ignore_diagnoses
    is_failing = counts and "failing_rewards" not in ignored
    is_unscored = abstained and "unscored_rows" not in ignored
    status: Status = "warning" if is_failing or is_unscored else "ok"
    if max(rates, default=0) > config.train.max_reward_failure_rate:
        status = "fault"
        lines.append("That is above train.max_reward_failure_rate. Fix it.")
    elif not num_scored:
        status = "fault"
        lines.append("Check that the function in rewards returns a number, and not None.")
    return Item("rewards", status, "\n".join(lines))


def _variance(groups: Groups, config: Config) -> Item:
    rewards = [e.reward for group in groups for e in group if e.reward is not None]
    text = f"The rewards run from {min(rewards):.3g} to {max(rewards):.3g}, with a mean of "
    text += f"{statistics.fmean(rewards):.3g}."
    num_varied = _num_varied(groups, config)
    if config.algorithm.min_group_size > 1:
        text = f"{len(groups) - num_varied} of {len(groups)} groups are flat. {text}"
    first = next(e for group in groups for e in group if e.reward is not None)
    advice = (
        "No completion is better than another, so there is nothing to learn from. If the reward "
        "misreads them, fix rewards. If the task is too hard or too easy, change data.train."
    )
    shown = f"For {first.task.row.place}, {first.completion[-200:]!r} got {first.reward:.3g}."
    # These give such a run something to learn from all the same.
    has_other_signal = config.step_scorer or config.algorithm.second_try_hint or config.teacher
    status: Status = "warning" if has_other_signal else "fault"
    return verdict("flat groups", text, num_varied > 0, status, f"{advice}\n{shown}")


def _num_varied(groups: Groups, config: Config) -> int:
    """Count the groups whose rewards differ. Without a group baseline, all completions are one."""
    if config.algorithm.min_group_size == 1:
        groups = [[episode for group in groups for episode in group]]
    return sum(not is_flat(group) for group in groups)
