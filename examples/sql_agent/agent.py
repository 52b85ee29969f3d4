"""A text-to-SQL agent that repairs its own errors. It knows the `openai` SDK, and not ThinkRL."""

import re
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any

from openai import OpenAI

TASK = "{schema}\n\nWrite one SQLite query for this question: {question}"
# One solved question about another database shows what a reply looks like.
BOOKS = "CREATE TABLE books (title TEXT, author TEXT, year INTEGER)"
EXAMPLE = [
    {"role": "user", "content": TASK.format(schema=BOOKS, question="Who wrote Emma?")},
    {"role": "assistant", "content": "SELECT author FROM books WHERE title = 'Emma';"},
]
TRIES = 3
MAX_INSTRUCTIONS = 1_000_000
READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION)
# The first query anywhere in a reply counts, so that prose and fences around it cost nothing.
QUERY = re.compile(r"\bSELECT\b.*?(?=;|```|\n\n|$)", re.DOTALL)


def answer(
    question: str, sql: str, database: str, base_url: str, api_key: str, model: str
) -> float:
    """Ask for a query until one runs, and return 1 if it gives the rows that `sql` does."""
    schema = "\n".join(text for (text,) in run("SELECT sql FROM sqlite_master", database))
    messages: list[Any] = [
        *EXAMPLE,
        {"role": "user", "content": TASK.format(schema=schema, question=question)},
    ]
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(TRIES):
            (choice,) = client.chat.completions.create(
                model=model, messages=messages, max_tokens=32
            ).choices
            reply = choice.message.content or ""
            try:
                return float(Counter(run(query_in(reply), database)) == Counter(run(sql, database)))
            except (sqlite3.Error, ValueError) as error:
                complaint = f"That failed: {error}. Write the query again."
                messages += [choice.message, {"role": "user", "content": complaint}]
    return 0.0


def query_in(reply: str) -> str:
    """Return the first query in a reply."""
    if not (found := QUERY.search(reply)):
        raise ValueError("there is no SELECT statement")
    return found[0]


def run(query: str, database: str) -> list[tuple[Any, ...]]:
    """Return the rows of a query, which can only read, and is stopped if it takes too long."""
    with closing(sqlite3.connect(f"{Path(database).resolve().as_uri()}?mode=ro", uri=True)) as db:
        db.set_authorizer(lambda action, *_: int(action not in READING))
        db.set_progress_handler(lambda: 1, MAX_INSTRUCTIONS)
        db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 100_000)
        return db.execute(query).fetchall()
