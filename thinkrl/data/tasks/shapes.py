"""A generated picture task: counting the shapes of one colour."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from thinkrl.data.tasks.splitting import belongs_to
from thinkrl.utils.imports import require_extra
from thinkrl.utils.seeding import derive_seed

_COLOURS = {"red": "#dc1e1e", "green": "#1ea032", "blue": "#1e46dc", "yellow": "#f0c800"}
_MOST_OF_A_COLOUR = 3
_GRID, _CELL, _SHAPE = 3, 64, 44
_EVAL_ONE_IN = 5
_NUM_DRAWS = 2000


def shapes(split: str) -> Iterator[dict[str, Any]]:
    """Pictures with up to three shapes in each of two colours, and a question for each colour.

    The answers 0 to 3 are about equally common. An arrangement of the colours on the grid belongs
    to one split.
    """
    require_extra("PIL", extra="vision")
    for index in range(_NUM_DRAWS):
        rng = np.random.default_rng(derive_seed("shapes", index))
        pair = rng.permutation(list(_COLOURS))[:2].tolist()
        colours = [c for c in pair for _ in range(rng.integers(_MOST_OF_A_COLOUR + 1))]
        cells = dict(zip(rng.permutation(_GRID**2).tolist(), colours, strict=False))
        if cells and belongs_to(split, *sorted(cells.items()), eval_one_in=_EVAL_ONE_IN):
            image = _draw(cells, rng)
            for colour in pair:
                prompt = f"How many {colour} shapes are there? Answer with a number."
                yield {"prompt": prompt, "image": image, "answer": str(colours.count(colour))}


def _draw(cells: dict[int, str], rng: np.random.Generator) -> bytes:
    from PIL import Image, ImageDraw

    picture = Image.new("RGB", (_GRID * _CELL,) * 2, "white")
    pen = ImageDraw.Draw(picture)
    for cell, colour in cells.items():
        x, y = (_CELL * i + int(rng.integers(4, _CELL - _SHAPE - 3)) for i in divmod(cell, _GRID))
        draw = pen.ellipse if rng.integers(2) else pen.rectangle
        draw((x, y, x + _SHAPE, y + _SHAPE), fill=_COLOURS[colour])
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()
