"""Writes a small database, and questions about it with their queries. Usage: company.py FOLDER."""

import json
import random
import sqlite3
import sys
from contextlib import closing
from itertools import product
from pathlib import Path

SCHEMA = "CREATE TABLE staff (name TEXT, city TEXT, team TEXT, age INTEGER, salary INTEGER)"
CITIES = ("Oslo", "Lima", "Cairo", "Perth", "Quito", "Hanoi", "Dakar", "Turin", "Osaka", "Leeds")
TEAMS = ["Sales", "Legal", "Design", "Support", "Finance", "Research"]
AVERAGES = {"average": "AVG", "highest": "MAX", "lowest": "MIN"}
HELD_OUT = 200


def questions() -> list[tuple[str, str]]:
    """Return each question with the query that answers it."""
    filters = {f"in {city}": f"city = '{city}'" for city in CITIES}
    filters |= {f"in the {team} team": f"team = '{team}'" for team in TEAMS}
    filters |= {f"older than {age}": f"age > {age}" for age in range(25, 60, 2)}
    filters |= {f"younger than {age}": f"age < {age}" for age in range(26, 60, 2)}
    filters |= {f"who earn more than {pay}": f"salary > {pay}" for pay in range(3000, 8000, 250)}
    asked = {"How many people are there {}?": "COUNT(*)", "List the names of people {}.": "name"}
    for (word, function), column in product(AVERAGES.items(), ("age", "salary")):
        asked[f"What is the {word} {column} of people {{}}?"] = f"{function}({column})"
    return [
        (text.format(phrase), f"SELECT {selected} FROM staff WHERE {condition}")
        for (text, selected), (phrase, condition) in product(asked.items(), filters.items())
    ]


def write(folder: Path) -> None:
    """Write `company.db`, `train.jsonl` and `held_out.jsonl`."""
    folder.mkdir(parents=True, exist_ok=True)
    rng, database = random.Random(0), folder / "company.db"
    database.unlink(missing_ok=True)
    people = [
        (
            f"P{n}",
            rng.choice(CITIES),
            rng.choice(TEAMS),
            rng.randint(20, 65),
            rng.randint(2000, 9000),
        )
        for n in range(400)
    ]
    with closing(sqlite3.connect(database)) as db, db:
        db.execute(SCHEMA)
        db.executemany("INSERT INTO staff VALUES (?, ?, ?, ?, ?)", people)
    rows = [{"question": q, "sql": sql, "database": str(database)} for q, sql in questions()]
    rng.shuffle(rows)
    for name, part in (("held_out", rows[:HELD_OUT]), ("train", rows[HELD_OUT:])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
