"""The symptoms of a run that is going wrong. Each returns its advice, or None if it is absent.

The thresholds lean towards silence: a warning that healthy runs get too is soon ignored.
"""

import math
from collections.abc import Callable

from thinkrl.config.train import DIAGNOSES
from thinkrl.diagnostics.trends import Evaluation, Trends

# A model that solves 3% of its problems goes this long without a success once in 2,400 tries.
FLAT_COMPLETIONS = 256
_FLAT_GROUPS = 64
MOST = 0.5
# Rounding in bfloat16 stays below the first, and the second is what stops a run on vLLM.
_NOTABLE_GAP = 0.05
_LARGE_GAP = 0.15


def cut_off(run: Trends) -> str | None:
    """Most completions reach the token limit."""
    # A healthy run often starts with most completions cut off, and soon learns to end them.
    num_completions = run.step * run.prompts_per_step * run.group_size
    is_early = run.step < 10 and (run.step != run.setting("train.steps") or num_completions < 40)
    share = _share_above(0.95 if is_early else MOST, run, "rollout/truncated")
    if not share or not run.has_rewards:
        return None
    return (
        f"Most completions are cut off ({share:.0%}), so the reward sees few finished ones. Raise "
        "rollout.max_new_tokens, or set rollout.stop if the model never ends its turn."
    )


def out_of_turns(run: Trends) -> str | None:
    """Most episodes reach the turn limit."""
    if not (share := _share_above(MOST, run, "rollout/out_of_turns")):
        return None
    return (
        f"Most episodes run out of turns ({share:.0%}). Raise rollout.max_turns, unless the "
        "environment is meant to go on until then."
    )


def _share_above(limit: float, run: Trends, name: str) -> float | None:
    """Return a share that is above `limit` for some steps, or in the whole of a shorter run."""
    series = run[name]
    is_over = run.step == run.setting("train.steps")
    shares = (series.lasting, series.now, series.recent if is_over else math.nan)
    return next((share for share in shares if share > limit), None)


def flat_rewards(run: Trends) -> str | None:
    """No reward differs from its baseline, for long or for the whole of a short run."""
    num_groups = run.num_flat_groups
    is_long = num_groups >= _FLAT_GROUPS and num_groups * run.group_size >= FLAT_COMPLETIONS
    is_whole_run = run.num_flat_steps == run.step == run.setting("train.steps")
    has_other_signal = run.setting("step_scorer") or run.is_distilling
    if run.num_flat_steps < 3 or not (is_long or is_whole_run) or has_other_signal:
        return None
    which = "all the completions of a prompt" if run.compares_groups else "all completions"
    return (
        f"For {run.num_flat_steps} steps, {which} have got the same reward (the mean is "
        f"{run.line['reward/mean']:.3g}), so there is nothing to learn from. Read samples.jsonl. "
        "If the reward misreads the completions, fix rewards. If the task is too hard or too easy, "
        "change data.train, or raise rollout.samples_per_prompt."
    )


def entropy_collapse(run: Trends) -> str | None:
    """The policy has become all but deterministic."""
    # A sampler without log-probs, such as a diffusion model's, leaves only the text to go by.
    has_logprobs = "rollout/entropy" in run.line
    entropy = run["rollout/entropy" if has_logprobs else "rollout/answer_entropy"]
    if not entropy.now < min(0.1, entropy.start / 10):
        return None
    bonus = ", or raise algorithm.entropy_coef" * (
        has_logprobs and run.setting("algorithm.entropy_coef") is not None
    )
    return (
        f"The entropy has collapsed, from {entropy.start:.2g} to {entropy.now:.2g}: the model has "
        f"stopped exploring. Unless the task is solved, lower algorithm.learning_rate{bonus}."
    )


def kl_blow_up(run: Trends) -> str | None:
    """The policy is far from the reference. Only online algorithms log a KL per token."""
    if not (run["kl"].lasting > 2 and "rollout/length" in run.line):
        return None
    return (
        f"The KL from the starting model has blown up, to over {run['kl'].lasting:.3g} per token. "
        "Lower algorithm.learning_rate, or raise algorithm.kl_coef."
    )


def sampler_drift(run: Trends) -> str | None:
    """The trainer gives the sampled tokens other log-probs than the sampler did."""
    gap, is_stale = run["mismatch_gap"], run.setting("rollout.max_staleness")
    expected = run.setting("rollout.vllm.max_gap") or 0
    has_climbed = not is_stale and gap.lasting > _NOTABLE_GAP and gap.lasting > 5 * gap.start
    if not (gap.lasting > max(_LARGE_GAP, expected) or has_climbed):
        return None
    if is_stale:
        fix = "Lower rollout.max_staleness or algorithm.learning_rate."
    elif run.setting("rollout.sampler") == "vllm":
        fix = (
            "Serve the model unquantised and in the trainer's dtype, or set rollout.sampler=local."
        )
    else:
        fix = "Set model.dtype=float32 or model.fast_path=false; `thinkrl check` compares them."
    return (
        f"The sampler has drifted from the trainer: their log-probs differ by {gap.lasting:.2g} "
        f"per token, so the completions are not those of the model that is trained. {fix}"
    )


def held_out_falls(run: Trends) -> str | None:
    """Since the best evaluation, training reward rose and held-out reward fell, beyond noise."""
    if (fall := _held_out_fall(run)) is None:
        return None
    best, now = fall
    if not now.training_reward - best.training_reward > _noise(run):
        return None
    return (
        f"Since step {best.step}, the training reward has risen from {best.training_reward:.3g} to "
        f"{now.training_reward:.3g}, but the held-out reward has fallen from {best.reward:.3g} to "
        f"{now.reward:.3g}. The model is learning its training prompts, or a flaw in the reward: "
        "compare samples.jsonl with eval_samples.jsonl. Add rows to data.train, or lower "
        "train.steps."
    )


def reward_falls(run: Trends) -> str | None:
    """Held-out reward fell and training reward did not rise, or that is far below its start."""
    fall, reward = _held_out_fall(run), run["reward/mean"]
    # Unshuffled rows may be meant to get harder.
    is_comparable = run.setting("data.shuffle") is not False and not run.setting("data.streaming")
    if fall is not None and fall[1].training_reward <= fall[0].training_reward:
        best, now = fall
        seen = (
            f"since step {best.step}, the held-out reward has fallen from {best.reward:.3g} to "
            f"{now.reward:.3g}, and the training reward has gone from {best.training_reward:.3g} "
            f"to {now.training_reward:.3g}"
        )
    elif is_comparable and reward.start - reward.now > 4 * _noise(run):
        seen = f"the training reward has fallen from {reward.start:.3g} to {reward.now:.3g}"
    else:
        return None
    anchor = ", or raise algorithm.kl_coef" * (run.setting("algorithm.kl_coef") is not None)
    return (
        f"The model is getting worse: {seen}. Lower algorithm.learning_rate, or raise "
        f"rollout.prompts_per_step{anchor}."
    )


def teacher_kl_rises(run: Trends) -> str | None:
    """The student is further from its teacher than it began, and no reward is pulling it away."""
    kl = run["teacher_kl"]
    # A teacher that follows the student, or is shown its successes, is no fixed target.
    hint = run.setting("teacher.hint") or ""
    is_moving = run.setting("teacher.update_rate") or "{successful_completion}" in hint
    if is_moving or run.setting("algorithm.teacher_coef") or not kl.now > 1.5 * kl.start > 0:
        return None
    if not kl.now - kl.start > 3 * kl.scatter / math.sqrt(run.window):
        return None
    return (
        f"The student is moving away from its teacher: teacher_kl has risen from {kl.start:.3g} to "
        f"{kl.now:.3g}. Lower algorithm.learning_rate, or set train.warmup_steps."
    )


def _held_out_fall(run: Trends) -> tuple[Evaluation, Evaluation] | None:
    """Return the best evaluation and this step's, if that is worse beyond noise."""
    now, best = run.evaluation, run.best_evaluation
    if now is None or best is None:
        return None
    # Three errors, not two: the best of many evaluations was a lucky one.
    if best.reward - now.reward <= 3 * math.hypot(best.error, now.error):
        return None
    if math.isnan(best.training_reward):
        best = best._replace(training_reward=run["reward/mean"].start)
    return best, now


def _noise(run: Trends) -> float:
    """Return the standard error of a change in training reward, at most: a group counts once."""
    within = run["reward/std"]
    # With few prompts in a step, most of the rewards' spread lies between the steps.
    spread = math.hypot(max(within.start, within.now), run["reward/mean"].scatter)
    return spread * math.sqrt(2 / (run.window * run.prompts_per_step))


def runaway_length(run: Trends) -> str | None:
    """Completions grow into the limit, or for no gain. Growth that pays and fits is healthy."""
    length, cut, reward = run["rollout/length"], run["rollout/truncated"], run["reward/mean"]
    if not run.has_rewards:
        return None
    if length.now > 1.5 * length.start and cut.now > cut.start + 0.25:
        harm = f"{cut.now:.0%} are now cut off"
    elif length.now > 3 * length.start and reward.now <= reward.start:
        harm = "the reward has not risen"
    else:
        return None
    has_buffer = run.setting("algorithm.overlong_buffer") is not None
    fix = "set algorithm.overlong_buffer" if has_buffer else "add a length penalty to rewards"
    return (
        f"The length is running away: completions have grown from {length.start:.0f} to "
        f"{length.now:.0f} tokens, and {harm}. If the reward pays for padding, fix it or {fix}. "
        "If the longer completions are better, raise rollout.max_new_tokens."
    )


def failing_rewards(run: Trends) -> str | None:
    """One reward keeps raising errors or timing out."""
    for name in run.line:
        if name.startswith("reward/") and name.endswith("/failures") and run[name].lasting >= 0.1:
            label = name.removeprefix("reward/").removesuffix("/failures")
            return (
                f"Reward '{label}' keeps failing, on at least {run[name].lasting:.0%} of the "
                "completions that it applies to. They are not trained on, so the model is never "
                "corrected for them. The reasons are under 'failures' in samples.jsonl: fix that "
                "entry of rewards, or lower train.max_reward_failure_rate to stop at such a step."
            )
    return None


def failing_tools(run: Trends) -> str | None:
    """One tool raises in most of its calls."""
    for name in run.line:
        is_rate = name.startswith("tools/") and name.endswith("/error_rate")
        if is_rate and (share := _share_above(MOST, run, name)):
            return (
                f"The tool '{name.split('/')[1]}' keeps raising, in {share:.0%} of its calls, so "
                "the model reads errors in place of results. They are under 'turns' in "
                "samples.jsonl: fix the tool, or its description if the model misuses it."
            )
    return None


def unscored_rows(run: Trends) -> str | None:
    """Every reward abstains on a part of the completions. If it is on all, that is `no_scores`."""
    share = _share_above(0.1, run, "reward/abstained")
    if not share or run["reward/unscored"].lasting == 1:
        return None
    return (
        f"No reward scores {share:.0%} of the completions, so they are sampled and never trained "
        "on. Check 'only' in rewards, and when your functions return None."
    )


def no_scores(run: Trends) -> str | None:
    """Every reward abstains."""
    if run["reward/unscored"].lasting != 1:
        return None
    return (
        "No completion is getting a score, so nothing is trained. Check that the function in "
        "rewards returns a number, and not None."
    )


def skipped_updates(run: Trends) -> str | None:
    """An update was left out."""
    if not run.line.get("skipped_updates"):
        return None
    return (
        "The loss or the gradient was not finite, so an update was skipped. If skipped_updates "
        "keeps rising, lower algorithm.learning_rate, or set model.dtype to bfloat16 or float32."
    )


SYMPTOMS: dict[str, Callable[[Trends], str | None]] = {name: globals()[name] for name in DIAGNOSES}
