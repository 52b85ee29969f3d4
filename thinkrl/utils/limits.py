"""The limits on what is read, as docs/data.md and docs/configs.md state them."""

MIB = 2**20

MAX_ROW_SIZE = 256 * MIB
"""The characters of text and the bytes of images in one row."""
MAX_NESTING = 64
"""Levels of lists and objects, in a row or a config."""

MAX_REWARD = 3.4e38
"""The size of a reward. Training holds rewards in float32, where a larger one is infinite."""

MAX_GZIP_RATIO = 250
"""How many times its size a gzip file may unpack to, once it is past `FREE_GZIP_SIZE`."""
FREE_GZIP_SIZE = 256 * MIB

MAX_CONFIG_SIZE = 4 * MIB
"""The characters in a config file, also with its aliases written out."""
MAX_CONFIG_VALUES = 20_000
"""The keys and values in a config file, with its aliases written out."""
MAX_EXTENDS = 16
"""The files in one chain of `extends`."""
