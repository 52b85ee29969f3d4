"""A vision-language model's processor: the tokens and the pixels that stand for an image."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from torch import Tensor

from thinkrl.data.images import Image
from thinkrl.utils.errors import InputError, first_line
from thinkrl.utils.tokenizer import decode, render_chat

# The first is also run through the tower. A wide image is split into the fewest tiles.
_PROBE_SIZES = ((224, 56), (56, 56))


class Processor:
    """Wraps a transformers processor.

    A chat template writes one marker for an image. The processor expands it to a run of tokens,
    among them a placeholder for each of the image's features. The run depends only on the image's
    size, so it is worked out once for each size, and rendering a row processes no pixels.

    Args:
        processor: What `AutoProcessor` loads.
        image_token_id: The placeholder, from the model's config.
        options: Settings of the image processor, for each call.
    """

    def __init__(
        self, processor: Any, image_token_id: int, options: Mapping[str, Any] | None = None
    ) -> None:
        self.image_token_id = image_token_id
        self._processor = processor
        self._options = {"add_special_tokens": False, "return_tensors": "pt", **(options or {})}
        self._tokenizer = processor.tokenizer
        self._marker = str(processor.image_token)
        self._placeholder = self._tokenizer.convert_ids_to_tokens(image_token_id)
        self._runs: dict[tuple[int, int], str] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Processor":
        return self

    def expand(self, text: str, images: Sequence[Image]) -> str:
        """Return a templated text with each marker replaced by its image's run of tokens."""
        if images and (reason := self.why_not(len(images))):
            raise InputError(reason)
        pieces = text.split(self._marker)
        if len(pieces) != len(images) + 1 or any(self._placeholder in p for p in pieces):
            raise InputError(
                f"it has {len(images)} images, but its text has the model's image token "
                f"{self._marker} {len(pieces) - 1} times. Give an image for each, or remove it."
            )
        return self._join(pieces, images)

    def num_features(self, image: Image) -> int:
        """Return how many placeholders stand for an image."""
        return self._run(image).count(self._placeholder)

    def placeholders(self, token_ids: Sequence[int], images: Sequence[Image]) -> list[int]:
        """Return the positions of the images' features. A later placeholder was sampled."""
        wanted = sum(map(self.num_features, images))
        found = [t for t, token in enumerate(token_ids) if token == self.image_token_id]
        if len(found) < wanted:
            raise InputError(
                f"A sequence has {len(found)} image tokens, but its images have {wanted} features. "
                "Tokenise it with the model's processor, and do not cut through an image."
            )
        return found[:wanted]

    def inputs(self, rows: Sequence[Sequence[Image]]) -> dict[str, Tensor]:
        """Return the model's inputs, pixels included, for rows that hold nothing but images."""
        return self._process([self._marker * len(images) for images in rows], rows)

    def why_not(self, num_images: int) -> str | None:
        """Return why a row with this many images cannot be rendered, or None if it can."""
        return self._fault_with_one or (self._fault_with_two if num_images > 1 else None)

    def save_pretrained(self, folder: str | Path) -> None:
        """Write the processor, with its tokenizer, for `AutoProcessor`."""
        self._processor.save_pretrained(str(folder))

    @cached_property
    def _fault_with_one(self) -> str | None:
        return self._probe([blank_image(_PROBE_SIZES[0])])

    @cached_property
    def _fault_with_two(self) -> str | None:
        return self._probe([blank_image(size) for size in _PROBE_SIZES])

    def _probe(self, images: Sequence[Image]) -> str | None:
        """Compare our tokens for a short chat with those that the processor itself gives."""
        parts = [p for _ in images for p in ({"type": "image"}, {"type": "text", "text": "a b"})]
        chat = [{"role": "user", "content": parts}]
        text = render_chat(self._tokenizer, chat, add_generation_prompt=True)
        if text.count(self._marker) != len(images):
            return (
                f"the chat template does not write {self._marker} for each image. "
                "Set model.chat_template to one that does."
            )
        joined = self._join(text.split(self._marker), images)
        expected = self._process([text], [images])["input_ids"][0].tolist()
        if self._tokenizer.encode(joined, add_special_tokens=False, verbose=False) == expected:
            return None
        fix = "Give a row only one image." if len(images) > 1 else "Name another model."
        return (
            f"{type(self._processor).__name__} changes an image's tokens with what surrounds it, "
            f"which is not supported. {fix}"
        )

    def _join(self, pieces: Sequence[str], images: Sequence[Image]) -> str:
        runs = [*map(self._run, images), ""]
        return "".join(piece + run for piece, run in zip(pieces, runs, strict=True))

    def _run(self, image: Image) -> str:
        if image.size not in self._runs:
            token_ids = self.inputs([[image]])["input_ids"][0].tolist()
            self._runs[image.size] = decode(self._tokenizer, token_ids)
        return self._runs[image.size]

    def _process(self, texts: list[str], rows: Sequence[Sequence[Image]]) -> dict[str, Tensor]:
        pictures = [[image.open() for image in images] for images in rows]
        try:
            return dict(self._processor(text=texts, images=pictures, **self._options))
        except (ValueError, TypeError, KeyError, StrictDataclassError) as error:
            raise InputError(
                f"the model's processor refused an image ({first_line(error)}). "
                "Check the image's size, and model.vision.image_options."
            ) from error


def blank_image(size: tuple[int, int] = _PROBE_SIZES[0]) -> Image:
    """Return a white image, for probes."""
    from PIL import Image as Pillow

    return Image.read(Pillow.new("RGB", size, "white"))
