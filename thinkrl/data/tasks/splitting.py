"""Keeping a generated task's held-out problems out of its training split."""

from thinkrl.utils.seeding import derive_seed


def belongs_to(split: str, *problem: object, eval_one_in: int = 10) -> bool:
    """Whether a problem, given as the JSON values that make it what it is, is in this split."""
    return (derive_seed("split", *problem) % eval_one_in == 0) == (split == "eval")
