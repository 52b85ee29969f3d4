"""Images, as rows hold them: files, bytes or Pillow images."""

import base64
import hashlib
import io
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from thinkrl.utils.errors import InputError, first_line
from thinkrl.utils.imports import require_extra

SOURCE_KEYS = ("image", "path", "url", "image_url")
# Pillow hands some other formats to outside programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)


@dataclass(frozen=True)
class Image:
    """An image that is decoded only when it is needed. Those of the same content are equal.

    Make one with `Image.read`.

    Attributes:
        digest: A hash of the content.
        source: A file, the bytes of one, or a Pillow image.
    """

    digest: str
    source: Any = field(compare=False, repr=False)

    @classmethod
    def read(cls, value: Any, folder: Path | None = None) -> "Image":
        """Take a path, a `data:` URL, bytes, `{"bytes", "path"}` or a Pillow image.

        Args:
            value: The image. Nothing is ever downloaded.
            folder: Where a relative path is looked for first, before the working folder.
        """
        if isinstance(value, Image):
            return value
        if isinstance(value, Mapping):
            keys = (key for key in ("bytes", *SOURCE_KEYS) if value.get(key) is not None)
            if key := next(keys, None):
                return cls.read(value[key], folder)
        if isinstance(value, str) and value.startswith("data:"):
            try:
                value = base64.b64decode(value.partition(",")[2])
            except ValueError as error:
                raise InputError(f"a data: URL is not base64 ({error}). Repair it.") from error
        if isinstance(value, str | Path):
            value, content = _read_file(str(value), folder)
        elif isinstance(value, bytes):
            content = value
        elif type(value).__module__.startswith("PIL."):
            upright = cls("", value).open()
            content = repr(upright.size).encode() + upright.tobytes()
        else:
            raise InputError(f"an image must be a path or bytes, but is {value!r:.60}.")
        return cls(hashlib.sha256(content).hexdigest(), value)

    def open(self) -> Any:
        """Return an upright Pillow image in RGB, with any transparency on white."""
        require_extra("PIL", extra="vision")
        from PIL import Image as Pillow
        from PIL import UnidentifiedImageError

        source = io.BytesIO(self.source) if isinstance(self.source, bytes) else self.source
        try:
            if isinstance(source, Pillow.Image):
                upright = _upright(source)
            else:
                with Pillow.open(source, formats=_FORMATS) as stored:
                    upright = _upright(stored)
        except (OSError, ValueError, SyntaxError, Pillow.DecompressionBombError) as error:
            is_unknown = isinstance(error, UnidentifiedImageError)
            reason = f"it is not {', '.join(_FORMATS)}" if is_unknown else first_line(error)
            raise InputError(
                f"the image {self} cannot be read ({reason}). Replace it, or remove the row."
            ) from error
        white = Pillow.new("RGBA", upright.size, "white")
        return Pillow.alpha_composite(white, upright).convert("RGB")

    @cached_property
    def size(self) -> tuple[int, int]:
        """Its width and height. All of it is decoded, so that a damaged file shows now."""
        width, height = self.open().size
        return width, height

    def __str__(self) -> str:
        return str(self.source) if isinstance(self.source, Path) else f"sha256:{self.digest[:16]}"


def _upright(picture: Any) -> Any:
    from PIL import Image as Pillow
    from PIL import ImageOps

    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):
        # Pillow would clip 16-bit grey at 255, which leaves nearly all of it white.
        picture = Pillow.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    return picture.convert("RGBA")


def _read_file(name: str, folder: Path | None) -> tuple[Path, bytes]:
    if _URL.match(name):
        raise InputError(f"the image {name:.80} is a URL, and none is fetched. Name a local file.")
    try:
        path = Path(name).expanduser()
        tried = [(start / path).absolute() for start in (folder or Path(), Path())]
        if found := next((place for place in tried if place.is_file()), None):
            return found, found.read_bytes()
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"the image '{name:.80}' cannot be read ({first_line(error):.80}). "
            "Give a file's path, or base64 after 'data:image/png;base64,'."
        ) from error
    raise InputError(f"there is no image file {tried[0]}. Repair the path, or remove the row.")
