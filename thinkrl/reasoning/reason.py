"""`thinkrl.reason`: from a config to solutions, figures and a page of search trees."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from thinkrl.data.records import Row, Task, row_id
from thinkrl.evaluation.folder import PAGE, claim_folder, provenance, write_summary
from thinkrl.evaluation.metrics import estimates
from thinkrl.evaluation.rows import SplitFinder, evaluation_items
from thinkrl.reasoning.batching import run_together
from thinkrl.reasoning.explorer import Explorer, SearchContext
from thinkrl.reasoning.mcts import MCTS
from thinkrl.reasoning.page import render_page
from thinkrl.reasoning.runtime import ReasoningConfig, open_search
from thinkrl.reasoning.search import VOTES, ChainOfThought, Search, choose_solution
from thinkrl.rewards.steps.base import StepScorer
from thinkrl.rollouts.command_config import recorded_settings
from thinkrl.rollouts.runner import Runner
from thinkrl.rollouts.thinking import BudgetedSampler
from thinkrl.rollouts.tree import Node
from thinkrl.utils.digests import digest_of_job
from thinkrl.utils.errors import InputError
from thinkrl.utils.files import write_output
from thinkrl.utils.logging import WarnOnce, logger
from thinkrl.utils.memory import explaining_memory
from thinkrl.utils.reasoning import split_thought

_PROBLEMS_AT_A_TIME, _MAX_TREES_ON_PAGE = 64, 1000


def run_search(
    values: Mapping[str, Any], out: Path, prompts: Sequence[str], split_of: SplitFinder
) -> dict[str, Any]:
    """Search on the prompts, or else the held-out rows, write `out`, and return its summary."""
    config = ReasoningConfig.from_mapping(values)
    if prompts:
        config = config.model_copy(update={"data": config.data.for_bare_prompts()})
    with ExitStack() as cleanup:
        kept = cleanup.enter_context(claim_folder(out))
        scorer = _check_search(config, cleanup)
        context, runner = open_search(config, cleanup)
        tasks, num_trained = _tasks(config, context, prompts, split_of)
        if scorer is not None:
            for task in tasks:
                scorer.check(task)
        settings = {k: v for k, v in recorded_settings(config).items() if k != "labelling"}
        settings["train"] = {"seed": config.train.seed}
        warn = WarnOnce()
        asked = ((row_id(task.row), task.prompt_ids) for task in tasks)
        done = kept.resume(digest_of_job(settings, asked))
        for start in range(len(done), len(tasks), _PROBLEMS_AT_A_TIME):
            part = enumerate(tasks[start : start + _PROBLEMS_AT_A_TIME], start)
            explorers = [context.explorer(task, i, config.search.budget) for i, task in part]
            for explorer, solutions in _search(explorers, config, runner, scorer, warn):
                line, chosen = _line(explorer, solutions, config.search)
                is_shown = len(done) < _MAX_TREES_ON_PAGE
                done.append(line | {"tree": _outline(explorer, chosen) if is_shown else None})
            kept.add(done[start:])
            logger.info(f"Searched {len(done)} of {len(tasks)} problems.")
        lines = [{k: v for k, v in row.items() if k != "tree"} for row in done]
        summary = _summary(lines, config) | {"trained_rows": num_trained, "prompts": list(prompts)}
        summary |= provenance(settings)
        title, trees = f"{config.search.name} with {config.model.name}", done[:_MAX_TREES_ON_PAGE]
        write_output(out / PAGE, render_page(title, describe_figures(summary), trees))
        write_summary(out, summary)
        with kept.finishing() as write:
            for line in lines:
                write(line)
    return summary | {"lines": lines if prompts else []}


def describe_figures(summary: Mapping[str, Any]) -> dict[str, str]:
    """Return a summary's figures as text, by their labels."""
    texts = {}
    for name, figure in summary["figures"].items():
        form = ".1f" if name == "tokens" else ".1%"
        label = "tokens per problem" if name == "tokens" else name
        notes = [] if figure["rows"] == summary["rows"] else [f"on {figure['rows']} rows"]
        if name == "accuracy":
            vote = summary["settings"]["search"]["vote"]
            notes.insert(0, f"of {vote}, by {summary['accuracy_by'][0]}")
        interval = (
            "" if figure["low"] is None else " [{low:{0}}, {high:{0}}]".format(form, **figure)
        )
        texts[label] = "  ".join([f"{figure['mean']:{form}}{interval}", *notes])
    return texts


def _check_search(config: ReasoningConfig, cleanup: ExitStack) -> StepScorer | None:
    search, rollout = config.search, config.rollout
    if rollout.thinking_budget is not None and not isinstance(search, ChainOfThought):
        raise InputError("rollout.thinking_budget is for cot and best_of_n. Use search.budget.")
    if rollout.sampler == "vllm" and rollout.has_penalty and isinstance(search, MCTS):
        logger.warning("Under a repetition_penalty, vLLM gives no log-probs, so priors are equal.")
    if not search.needs_scorer:
        if config.step_scorer is not None:
            logger.warning(f"With these settings, {search.name} does not use the step_scorer.")
        return None
    if config.step_scorer is None:
        raise InputError(
            f"{search.name} rates steps, so it needs a step_scorer, such as "
            "{name: prm, model: FOLDER} or FILE.py:FUNCTION."
        )
    return cleanup.enter_context(closing(config.step_scorer.build()))


def _tasks(
    config: ReasoningConfig, context: SearchContext, prompts: Sequence[str], split_of: SplitFinder
) -> tuple[list[Task], int | None]:
    """Return the problems, and how many of them the model's run trained on."""
    if prompts:
        return context.tasks([Row({"prompt": text}, "--prompt") for text in prompts]), None
    if config.data.eval is None:
        raise InputError("data.eval is null. Give a question with --prompt, or rows with --data.")
    return evaluation_items(config, config.model, context.renderer, split_of, context.problem.check)


def _search(
    explorers: Sequence[Explorer],
    config: ReasoningConfig,
    runner: Runner,
    scorer: StepScorer | None,
    warn: WarnOnce,
) -> list[tuple[Explorer, list[Node]]]:
    sampler, budget = runner.sampler, config.rollout.thinking_budget
    if budget is not None:
        sampler = BudgetedSampler(sampler, explorers[0].context.renderer.tokenizer, budget)
    with explaining_memory("sampling or scoring"):
        found = run_together([config.search.run(e) for e in explorers], sampler, scorer)
    if failures := [(e, reason) for e in explorers for reason in e.failures]:
        message = (
            f"Rating a step failed, first on {failures[0][0].task.row.place}: {failures[0][1]}."
        )
        if scorer and not any(node.score is not None for e in explorers for node in e.root.walk()):
            raise InputError(f"{message} It gave no score at all. Fix it.")
        warn("scorer", f"{message} Steps without a score are not followed.")
    return list(zip(explorers, found, strict=True))


def _line(
    explorer: Explorer, solutions: Sequence[Node], search: Search
) -> tuple[dict[str, Any], Node | None]:
    has_scores = search.needs_scorer or search.vote != "majority_vote"
    winners = {
        vote: choose_solution(explorer, solutions, vote)
        for vote in VOTES[: None if has_scores else 1]
    }
    # Without a winner the root is graded: wrong, unless the row has no reference answer.
    grades = {vote: explorer.is_correct(node or explorer.root) for vote, node in winners.items()}
    chosen, task = winners[search.vote], explorer.task
    shown = chosen or next(iter(solutions), None)
    solution = shown.solution if shown else ""
    line = {
        "row": task.row.place,
        "prompt": str(task.messages[-1]["content"]),
        "gold": explorer.problem.gold(task),
        "solution": solution,
        "reply": split_thought(task.opening + solution).reply,
        "answer": chosen and explorer.answer(chosen),
        "correct": grades[search.vote],
        "correct_by_vote": grades,
        "tokens": explorer.num_tokens,
        "scorer_failures": explorer.failures,
    }
    return line, chosen


def _outline(explorer: Explorer, chosen: Node | None) -> dict[str, Any]:
    path = {explorer.root, *chosen.path} if chosen else set()
    outlines: dict[Node, dict[str, Any]] = {}
    for node in explorer.root.walk():
        outlines[node] = {
            **{
                name: getattr(node, name) for name in ("text", "status", "score", "visits", "value")
            },
            "prior": node.prior if node.logprobs else None,
            "answer": explorer.answer(node),
            "correct": explorer.is_correct(node) if node.status == "finished" else None,
            "chosen": node in path,
            "children": [],
        }
        if node.parent is not None:
            outlines[node.parent]["children"].append(outlines[node])
    return outlines[explorer.root]


def _summary(lines: Sequence[Mapping[str, Any]], config: ReasoningConfig) -> dict[str, Any]:
    columns = {"accuracy": [line["correct"] for line in lines]}
    if len(votes := lines[0]["correct_by_vote"]) > 1:
        columns |= {vote: [line["correct_by_vote"][vote] for line in lines] for vote in votes}
    columns["unanswered"] = [line["answer"] is None for line in lines]
    columns["tokens"] = [line["tokens"] for line in lines]
    figures = estimates(
        [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    )
    judges = [config.problem.import_path] if "accuracy" in figures else []
    return {"rows": len(lines), "figures": figures, "accuracy_by": judges}
