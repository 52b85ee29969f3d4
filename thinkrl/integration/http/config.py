"""Where a remote model is, how hard to press it, and where its key is kept."""

import os
import re
from pathlib import Path
from urllib.parse import urlsplit

from dotenv import dotenv_values
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from thinkrl.config.settings import Settings
from thinkrl.utils.errors import InputError, first_line


class HttpConfig(Settings):
    """A server that takes and returns JSON."""

    url: str
    """Its address. Nothing is sent anywhere else."""
    api_key_env: str | None = None
    """The variable that holds its key, in the environment or in `.env`. By default no key is sent,
    except OPENROUTER_API_KEY to OpenRouter."""
    max_concurrent: PositiveInt = 8
    """The most requests in flight, in each process."""
    timeout: PositiveFloat = 120
    """Seconds for one request."""
    retries: NonNegativeInt = 4
    """How often a request is sent again after a fault that may pass."""

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.username is not None or parts.query or parts.fragment:
            raise ValueError("it must hold no credentials or query. Use api_key_env for a key.")
        is_plain = url.isprintable() and " " not in url and parts.port != 0
        if parts.scheme not in ("http", "https") or not parts.hostname or not is_plain:
            raise ValueError("write it as http://HOST:PORT/PATH or https://HOST/PATH.")
        return url

    @field_validator("api_key_env")
    @classmethod
    def _check_name(cls, name: str | None) -> str | None:
        # The value is left out of the message, as it may well be the key itself.
        if name is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
            raise ValueError("give the name of a variable in capitals, such as MY_KEY, not a key.")
        return name

    def read_key(self) -> str | None:
        """Return the key for this server, from the environment or else from `./.env`.

        :meta private:
        """
        name, parts = self.api_key_env, urlsplit(self.url)
        if name is None and (parts.scheme, parts.hostname) == ("https", "openrouter.ai"):
            name = "OPENROUTER_API_KEY"
        if name is None:
            return None
        key = (os.environ.get(name) or _read_dotenv().get(name) or "").strip()
        if not key:
            raise InputError(f"{name} is not set. Export it, or write it in {Path.cwd() / '.env'}.")
        if not (key.isascii() and key.isprintable()):
            # httpx would refuse it too, but with the key in the message.
            raise InputError(f"{name} must be one line of plain ASCII. Copy the key again.")
        return key


def _read_dotenv() -> dict[str, str | None]:
    """The values stay out of `os.environ`, where child processes would inherit them."""
    try:
        return dotenv_values(".env", interpolate=False, encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Could not read .env as UTF-8 text: {first_line(error)}") from None
