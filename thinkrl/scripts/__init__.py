"""The command line: parse, call the library, print."""

__all__: list[str] = []
