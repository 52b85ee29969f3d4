"""YAML as people write it, within limits, and without YAML 1.1's surprising types."""

import re
from collections.abc import Mapping
from typing import Any

import yaml

from thinkrl.utils import limits
from thinkrl.utils.errors import InputError

_TAG = "tag:yaml.org,2002:"
_WHOLE_NUMBER = re.compile(r"^[-+]?(0|[1-9][0-9_]*)$")
_DECIMAL = re.compile(
    r"^([-+]?([0-9][0-9_]*\.[0-9_]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[-+]?[0-9]+[eE][-+]?[0-9]+"
    r"|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN))$"
)
_LATEX_AS_ESCAPE = re.compile(r"\x08(oxed|egin)|\x0c(rac|box)")
_PASTED_SPACE = re.compile(r"([\w-]+:)?\u00a0")
_HINTS = {
    r"found character '\t'": "Use spaces instead of tabs.",
    "found character '`'": "Remove any ``` lines around the config.",
    "escape": "Put text with backslashes in single quotes.",
}
_PASTED_SPACE_HINT = "There is a no-break space, as in text from a web page. Type a plain space."


def parse_yaml(text: str, place: str) -> Any:
    """Return the value of a YAML text, or raise an `InputError` that begins with `place`."""
    if len(text) > limits.MAX_CONFIG_SIZE:
        raise InputError(f"{place} is {_too_large()}")
    try:
        return yaml.load(text, _Loader)  # nosec B506
    except _RefusalError as error:
        raise InputError(f"{place}, line {error.line}: {error}") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = str(error.problem)
        hints = [hint for cause, hint in _HINTS.items() if cause in problem]
        if "\u00a0" in "".join(text.split("\n")[max(line - 2, 0) : line]):
            hints.append(_PASTED_SPACE_HINT)
        message = " ".join([f"{place}, line {line}: not valid YAML: {problem}.", *hints])
        raise InputError(message) from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(
            f"{place}, line {line}: YAML does not allow {text[error.position]!r}. Remove it."
        ) from error
    except (ValueError, LookupError, AttributeError) as error:
        # PyYAML lets these through from its conversions, as for `!!int x`.
        raise InputError(f"{place}: a value does not fit its type. Put it in quotes.") from error


def dump_yaml(values: Mapping[str, Any]) -> str:
    """Return YAML that `parse_yaml` and PyYAML both read back as `values`."""
    return yaml.dump(dict(values), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _RefusalError(Exception):
    def __init__(self, mark: Any, message: str) -> None:
        super().__init__(message)
        self.line = mark.line + 1


class _Loader(yaml.SafeLoader):
    """Reads `1e-5` as a number, and `007`, `1:30` and `2026-01-31` as the text that they are."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._num_values = self._num_characters = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        self._count(self._depth, getattr(event, "value", ""), event.start_mark)
        self._depth += 1
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            self._count_again(node, self._depth, event.start_mark)
        elif isinstance(node, yaml.MappingNode):
            _check_keys(node)
        elif isinstance(node, yaml.ScalarNode):
            _check_text(node)
        return node

    def _count_again(self, node: yaml.Node, depth: int, alias: Any) -> None:
        """Count what an alias stands for. It is shared here, but validation copies it."""
        if node.end_mark is None:
            raise _RefusalError(alias, "this alias is inside the value that it names. Remove it.")
        if isinstance(node, yaml.ScalarNode):
            self._num_characters += len(node.value)
            self._check_size(alias)
            return
        is_mapping = isinstance(node, yaml.MappingNode)
        for child in [part for pair in node.value for part in pair] if is_mapping else node.value:
            self._count(depth + 1, "", alias)
            self._count_again(child, depth + 1, alias)

    def _count(self, depth: int, text: str, mark: Any) -> None:
        if depth > limits.MAX_NESTING:
            raise _RefusalError(
                mark, f"it is nested more than {limits.MAX_NESTING} deep, the limit. Flatten it."
            )
        self._num_values += 1
        self._num_characters += len(text)
        self._check_size(mark)

    def _check_size(self, mark: Any) -> None:
        if (
            self._num_values > limits.MAX_CONFIG_VALUES
            or self._num_characters > limits.MAX_CONFIG_SIZE
        ):
            raise _RefusalError(mark, f"with any aliases written out, it is {_too_large()}")


class _Dumper(yaml.SafeDumper):
    """Also quotes text such as `1e5`, which `_Loader` would read as a number."""


_REPLACED = {f"{_TAG}{name}" for name in ("int", "float", "timestamp", "value")}
_Loader.yaml_implicit_resolvers = {
    first: [resolver for resolver in resolvers if resolver[0] not in _REPLACED]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(f"{_TAG}int", _WHOLE_NUMBER, list("-+0123456789"))
_Loader.add_implicit_resolver(f"{_TAG}float", _DECIMAL, list("-+.0123456789"))
_Dumper.add_implicit_resolver(f"{_TAG}float", _DECIMAL, list("-+.0123456789"))


def _too_large() -> str:
    return (
        f"past the limit of {limits.MAX_CONFIG_VALUES:,} values or "
        f"{limits.MAX_CONFIG_SIZE // limits.MIB} MiB for a config. Keep data in a file of its own."
    )


def _check_keys(node: yaml.MappingNode) -> None:
    seen = set()
    for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
        if key.value in seen:
            raise _RefusalError(key.start_mark, f"the key '{key.value}' is given twice. Keep one.")
        seen.add(key.value)


def _check_text(node: yaml.ScalarNode) -> None:
    """Refuse two slips that YAML would read without complaint, as other text than was meant."""
    if node.style is None and _PASTED_SPACE.match(node.value):
        raise _RefusalError(node.start_mark, f"not valid YAML. {_PASTED_SPACE_HINT}")
    if node.style == '"' and _LATEX_AS_ESCAPE.search(node.value):
        raise _RefusalError(
            node.start_mark,
            r"in double quotes, the backslash of \boxed or \frac makes a control character. "
            "Use single quotes.",
        )
