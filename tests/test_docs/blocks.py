"""The fenced blocks of the README and the manual.

`<!-- not run: REASON -->` on the line above a block keeps it from running: its configs, flags and
imports are then only validated. A block whose first line is `# NAME.py` or `# NAME.yaml` is that
file, for the whole of its page.
"""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from string import Template

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(p.relative_to(ROOT)) for p in ROOT.glob("docs/**/*.md"))]


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    text: str
    why_not_run: str | None

    @property
    def file_name(self):
        match = re.match(r"# (\w+\.(?:py|yaml))\b", self.text)
        return match and match[1]

    def commands(self):
        """Yield each shell command's words, without the variables that are set before it."""
        variables = {}
        for line in self.text.replace("\\\n", " ").splitlines():
            command = []
            words = shlex.split(Template(line).safe_substitute(variables), comments=True)
            if len(words) == 1 and re.match(r"[A-Z_]+=", words[0]):
                variables.update([words[0].split("=", 1)])
            for word in [*words, "&&"]:
                if word in ("&&", "&"):
                    yield from filter(None, [command])
                    command = []
                elif command or not re.match(r"[A-Z_]+=", word):
                    command.append(word)


def blocks_of(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    lines = ["", *text.splitlines()]
    for token in MarkdownIt().parse(text):
        if token.type == "fence":
            mark = re.fullmatch(r"<!-- not run: (.+) -->", lines[token.map[0]].strip())
            yield Block(f"{page}:{token.map[0] + 1}", token.info, token.content, mark and mark[1])
