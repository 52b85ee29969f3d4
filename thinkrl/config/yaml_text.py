"""Reading and writing a config's YAML, within limits."""

import re
from collections.abc import Mapping
from itertools import chain
from typing import Any

import yaml
from ruamel.yaml import YAML, AliasEvent, MappingNode, ScalarNode
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.tag import Tag

from thinkrl.utils import limits
from thinkrl.utils.errors import InputError

_TAG = "tag:yaml.org,2002:"
_FLOAT = (
    r"[-+]?([0-9][0-9_]*\.[0-9_]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[-+]?[0-9]+[eE][-+]?[0-9]+"
    r"|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)"
)
_PLAIN_SCALARS = re.compile(
    rf"(?P<int>[-+]?(0|[1-9][0-9_]*))|(?P<float>{_FLOAT})|(?P<null>~|[Nn]ull|NULL|)|(?P<merge><<)"
    r"|(?P<bool>[Tt]rue|TRUE|[Ff]alse|FALSE|[Yy]es|YES|[Nn]o|NO|[Oo]n|ON|[Oo]ff|OFF)"
)
_LATEX_AS_ESCAPE = re.compile(r"\x08(oxed|egin)|\x0c(rac|box)")
_PASTED_SPACE = re.compile(r"([\w-]+:)?\u00a0")
_HINTS = {
    r"found character '\t'": "Use spaces instead of tabs.",
    "found character '`'": "Remove any ``` lines around the config.",
    "escape": "Put text with backslashes in single quotes.",
}
_PASTED_SPACE_HINT = "There is a no-break space, as in text from a web page. Type a plain space."
_TOO_LARGE = (
    f"past the limit of {limits.MAX_CONFIG_VALUES:,} values or "
    f"{limits.MAX_CONFIG_SIZE // limits.MIB} MiB for a config. Keep data in a file of its own."
)


def parse_yaml(text: str, place: str) -> Any:
    """Return the value of a YAML text, or raise an `InputError` that begins with `place`."""
    if len(text) > limits.MAX_CONFIG_SIZE:
        raise InputError(f"{place} is {_TOO_LARGE}")
    loader = YAML(typ="safe", pure=True)
    loader.Composer, loader.Resolver = _CheckingComposer, _Resolver
    try:
        return loader.load(text)
    except InputError as error:
        raise InputError(f"{place}, {error}") from error
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hints = [hint for cause, hint in _HINTS.items() if cause in str(error.problem)]
        if "\u00a0" in "".join(text.split("\n")[max(line - 2, 0) : line]):
            hints.append(_PASTED_SPACE_HINT)
        message = " ".join([f"{place}, line {line}: not valid YAML: {error.problem}.", *hints])
        raise InputError(message) from error
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(
            f"{place}, line {line}: YAML does not allow {text[error.position]!r}. Remove it."
        ) from error
    except (ValueError, LookupError, AttributeError, TypeError, AssertionError) as error:
        # ruamel.yaml lets these through from its conversions, as for `!!int x`.
        raise InputError(f"{place}: a value does not fit its type. Put it in quotes.") from error


def dump_yaml(values: Mapping[str, Any]) -> str:
    """Return YAML that `parse_yaml` and PyYAML both read back as `values`."""
    return yaml.dump(dict(values), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Resolver(VersionedResolver):
    """Unlike YAML 1.2, reads `007` and `2026-01-31` as text, and `yes` and `off` as booleans."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is ScalarNode and implicit[0]:
            match = _PLAIN_SCALARS.fullmatch(value)
            return Tag(suffix=f"{_TAG}{match.lastgroup if match else 'str'}")
        return super().resolve(kind, value, implicit)


class _Dumper(yaml.SafeDumper):
    """Quotes what either YAML 1.1 or `_Resolver` would not read as text, such as `1e5`."""


_Dumper.add_implicit_resolver(f"{_TAG}float", re.compile(f"({_FLOAT})$"), list("-+.0123456789"))


class _CheckingComposer(Composer):
    """Checks each node as it is read, so that a config past a limit is refused early."""

    num_values = num_characters = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.parser.peek_event()
        if isinstance(event, AliasEvent):
            node = super().compose_node(parent, index)
            self._count_copy(node, self.depth, event)
            return node
        self._count(getattr(event, "value", ""), self.depth, event)
        node = super().compose_node(parent, index)
        _check_node(node)
        return node

    def _count_copy(self, node: Any, depth: int, alias: AliasEvent) -> None:
        """Count what an alias stands for. It is shared here, but validation copies it."""
        if node.end_mark is None:
            raise _refusal(alias, "this alias is inside the value that it names. Remove it.")
        if isinstance(node, ScalarNode):
            self._count(node.value, depth, alias)
            return
        self._count("", depth, alias)
        for child in chain(*node.value) if isinstance(node, MappingNode) else node.value:
            self._count_copy(child, depth + 1, alias)

    def _count(self, text: str, depth: int, event: Any) -> None:
        self.num_values += 1
        self.num_characters += len(text)
        if depth > limits.MAX_NESTING:
            limit = limits.MAX_NESTING
            raise _refusal(event, f"it is nested more than {limit} deep, the limit. Flatten it.")
        if (
            self.num_values > limits.MAX_CONFIG_VALUES
            or self.num_characters > limits.MAX_CONFIG_SIZE
        ):
            raise _refusal(event, f"with any aliases written out, it is {_TOO_LARGE}")


def _check_node(node: Any) -> None:
    """Refuse the mistakes that YAML would read without complaint, as other than was meant."""
    if isinstance(node, MappingNode):
        # ruamel.yaml skips its own check beside a `<<`, and quotes the values, which may be secret.
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, ScalarNode)):
            if key.value in seen:
                raise _refusal(key, f"the key '{key.value}' is given twice. Keep one.")
            seen.add(key.value)
    elif isinstance(node, ScalarNode):
        if node.style is None and _PASTED_SPACE.match(node.value):
            raise _refusal(node, f"not valid YAML. {_PASTED_SPACE_HINT}")
        if node.style == '"' and _LATEX_AS_ESCAPE.search(node.value):
            raise _refusal(
                node,
                r"in double quotes, the backslash of \boxed or \frac makes a control character. "
                "Use single quotes.",
            )


def _refusal(at: Any, problem: str) -> InputError:
    return InputError(f"line {at.start_mark.line + 1}: {problem}")
