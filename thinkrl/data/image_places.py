"""Finding the images of a row, and their places in its conversation."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from thinkrl.data.chat.messages import IMAGE_PARTS
from thinkrl.data.images import SOURCE_KEYS, Image
from thinkrl.data.records import Message
from thinkrl.utils.errors import InputError

_COLUMNS = ("images", "image")
# verl's and LLaVA's data write this in the text, whatever the model's own token is.
_TAG = "<image>"


def read_images(columns: Mapping[str, Any], folder: Path | None) -> dict[str, Any]:
    """Return a row's columns with each image as an `Image`, also those inside messages."""
    read = dict(columns)
    for name, value in columns.items():
        if name in _COLUMNS and (listed := _listed(value)):
            images = [Image.read(item, folder) for item in listed]
            # A renamed column is still there under its own name, and would be logged as bytes.
            names = [other for other, same in columns.items() if same is value]
            read |= dict.fromkeys(names, images if isinstance(value, list | tuple) else images[0])
        elif any(_parts(value)):
            read[name] = [_read_message(message, folder) for message in value]
    return read


def has_images(columns: Mapping[str, Any]) -> bool:
    """Whether a row has an image, or a place for one."""
    return bool(column_images(columns)) or any(
        part.get("type") in IMAGE_PARTS for value in columns.values() for part in _parts(value)
    )


def column_images(columns: Mapping[str, Any]) -> list[Any]:
    """Return what a row's `images` column holds, or else its `image`."""
    return next((listed for name in _COLUMNS if (listed := _listed(columns.get(name)))), [])


def images_in(messages: Any) -> tuple[Image, ...]:
    """Return the images that a conversation's messages hold, in order."""
    return tuple(p["image"] for p in _parts(messages) if isinstance(p.get("image"), Image))


def place_images(messages: Sequence[Message], columns: Mapping[str, Any]) -> list[Message]:
    """Put the images of a row's columns into the empty places of a conversation, in order.

    A place is a part `{"type": "image"}`, or `<image>` in a text. If there is none, the images
    open the first message of the user.
    """
    chat, images = list(messages), column_images(columns)
    if images:
        chat = [{**m, "content": _split_at_tags(m["content"])} for m in messages]
        if not any(map(_is_empty_place, _parts(chat))):
            first = next((i for i, m in enumerate(chat) if m["role"] == "user"), 0)
            content = [*({"type": "image"} for _ in images), *_as_parts(chat[first]["content"])]
            chat[first] = {**chat[first], "content": content}
    places = [part for part in _parts(chat) if _is_empty_place(part)]
    if len(places) != len(images):
        raise InputError(
            f"its messages have places for {len(places)} images, but its 'images' column has "
            f"{len(images)}. Give one for each place; data.columns.images=NAME names the column."
        )
    for place, image in zip(places, images, strict=True):
        place["image"] = image
    if images_in([message for message in chat if message["role"] == "assistant"]):
        raise InputError("an assistant's turn has an image, which a model cannot write. Move it.")
    return chat


def without_images(messages: Sequence[Message]) -> list[Message]:
    """Return a conversation with an empty place for each image, so that it is plain JSON."""

    def emptied(message: Message) -> Message:
        parts = [{"type": "image"} if p.get("type") == "image" else p for p in _parts([message])]
        return {**message, "content": parts} if parts else message

    return list(map(emptied, messages))


def _listed(value: Any) -> list[Any]:
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if item is not None and item != ""]


def _parts(messages: Any) -> Iterator[dict[str, Any]]:
    """Yield the parts of those messages whose content is a list. Any other value has none."""
    for message in messages if isinstance(messages, list | tuple) else ():
        if not isinstance(message, dict):
            return
        if isinstance(content := message.get("content"), list):
            yield from (part for part in content if isinstance(part, dict))


def _is_empty_place(part: Mapping[str, Any]) -> bool:
    return part.get("type") == "image" and "image" not in part


def _as_parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content or ""}]


def _split_at_tags(content: Any) -> Any:
    """Return fresh parts, with a place for each tag. Text without a tag stays text."""
    if not isinstance(content, list) and _TAG not in str(content):
        return content
    parts: list[dict[str, Any]] = []
    for part in _as_parts(content):
        if not isinstance(part, dict):
            raise InputError(f'a part of a message is {part!r:.40}, not {{"type": ...}}.')
        if _TAG not in str(part.get("text")):
            parts.append(dict(part))
            continue
        for text in filter(None, re.split(f"({_TAG})", part["text"])):
            parts.append({"type": "image"} if text == _TAG else {"type": "text", "text": text})
    return parts


def _read_message(message: Any, folder: Path | None) -> Any:
    def read(part: dict[str, Any]) -> dict[str, Any]:
        # A table gives each part the keys of all the others, and some templates look only at keys.
        part = {key: value for key, value in part.items() if value is not None}
        if part.get("type") in ("video", "audio"):
            raise InputError(f"a message has {part['type']}, and only images are read. Remove it.")
        if part.get("type") in IMAGE_PARTS and part.keys() & SOURCE_KEYS:
            return {"type": "image", "image": Image.read(part, folder)}
        return part

    if not any(_parts([message])):
        return message
    content = [read(part) if isinstance(part, dict) else part for part in message["content"]]
    return {**message, "content": content}
