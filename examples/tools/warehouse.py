"""A tool, a reward for calling it well, and rows for both stages. Usage: warehouse.py FOLDER."""

import json
import random
import sys
import zlib
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from transformers.utils import get_json_schema

ITEMS = "bolts lamps ropes kettles ladders tents bricks spoons drums mirrors gloves candles"
CITIES = "Oslo Lima Cairo Perth Quito Hanoi Dakar Turin Osaka Leeds Accra Porto Tunis Basel Cork"
QUESTIONS = (
    "How many {item} do we have in {city}?",
    "What is the stock of {item} at the {city} warehouse?",
    "A customer in {city} wants {item}. How many are left there?",
    "Count the {item} that are stored in {city}.",
)


def stock(item: str, city: str) -> int:
    """Count an item in a city's warehouse.

    Args:
        item: In the plural.
        city: Its name.
    """
    if item not in ITEMS.split() or city not in CITIES.split():
        raise ValueError("there is no such item or city")
    return 10 + zlib.crc32(f"{item} {city}".encode()) % 990


def valid_call(completion: str, turns: Sequence[Mapping[str, Any]]) -> float:
    """1 if the first turn is a call that the tool ran without an error."""
    return float(len(turns) > 1 and turns[1]["content"].isdigit())


def trace(question: str, item: str, city: str) -> dict[str, Any]:
    """Return a line of a fine-tuning file in OpenAI's format."""
    function = {"name": "stock", "arguments": json.dumps({"item": item, "city": city})}
    messages = [
        {"role": "user", "content": question},
        {
            "role": "assistant",
            "tool_calls": [{"id": "1", "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": "1", "content": str(stock(item, city))},
        {"role": "assistant", "content": f"There are {stock(item, city)}."},
    ]
    return {"messages": messages, "tools": [get_json_schema(stock)]}


def write_rows(folder: Path) -> None:
    """Write the traces, the prompts for RL and the held-out prompts. No two share a question."""
    rng = random.Random(0)
    pairs = rng.sample(list(product(ITEMS.split(), CITIES.split())), 180)
    asked = [(rng.choice(QUESTIONS).format(item=i, city=c), i, c) for i, c in pairs]
    prompts = [{"prompt": question, "answer": stock(i, c)} for question, i, c in asked]
    files = {
        "traces": [trace(*row) for row in asked[:64]],
        "prompts": prompts[64:116],
        "held_out": prompts[116:],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    write_rows(Path(sys.argv[1]))
