"""A generated task that a model of characters learns from random weights in a minute."""

from typing import Any

from thinkrl.data.tasks.splitting import belongs_to
from thinkrl.utils.seeding import derive_seed

_NUM_DRAWN = 5000
_LETTERS, _LENGTH = "abcdefghijklmnop", 5


def sorting(split: str) -> list[dict[str, Any]]:
    """Five letters to put in order: the prompt "hbeab=" has the answer "abbeh".

    An answer belongs to one split, so no held-out problem is trained on in any order.
    """
    rows = {}
    for row in range(_NUM_DRAWN):
        letters = [_LETTERS[derive_seed("letter", row, i) % len(_LETTERS)] for i in range(_LENGTH)]
        prompt, answer = f"{''.join(letters)}=", "".join(sorted(letters))
        if belongs_to(split, answer):
            rows[prompt] = {"prompt": prompt, "answer": answer}
    return list(rows.values())
