"""A vision-language model as a policy."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from thinkrl.data.batch import Batch
from thinkrl.data.images import Image
from thinkrl.data.processor import Processor, blank_image
from thinkrl.models.attention.packing import PrefixTree
from thinkrl.models.patching import dropout_off, overridden
from thinkrl.models.policies.base import Quantity, Scores
from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.models.vision.tower import (
    FeatureCache,
    decoder_inputs,
    find_image_obstacle,
    tower_weights,
)
from thinkrl.utils.errors import InputError

Rows = Sequence[Sequence[Image]]


class VisionPolicy(CausalPolicy):
    """A causal language model whose rows may have images.

    On the fast path, each distinct image is encoded once, and each of its features gets a virtual
    id: the placeholder's id plus k times the vocabulary's size, for row k of a table of features.
    Prefix trees then share an image between rows, and never take one image for another.

    The plain path is the model's own forward pass, one row at a time. It serves the models whose
    positions or masks depend on the images.

    Args:
        model: A transformers image-text-to-text model, with or without a peft adapter.
        processor: Its transformers processor. Without one, it takes only text.
        cache_mb: Host memory for features, if no weight of the tower requires a gradient.
        **options: Those of `TransformerPolicy`.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        processor: Any = None,
        *,
        cache_mb: float = 1024,
        **options: Any,
    ) -> None:
        if processor is not None and not isinstance(processor, Processor):
            processor = Processor(processor, model.config.image_token_id)
        # The base class probes the model, which reads these.
        self._processor: Processor | None = processor
        self._table: Tensor | None = None
        super().__init__(model, **options)
        is_trained = any(weight.requires_grad for weight in tower_weights(self.transformer))
        self._cache = None if is_trained else FeatureCache(cache_mb)

    @property
    def processor(self) -> Processor:
        """What turns images into tokens and pixels.

        :meta private:
        """
        if self._processor is None:
            raise InputError("Images need the model's processor: VisionPolicy(model, processor).")
        return self._processor

    def score(self, batch: Batch, want: Sequence[Quantity] = ("logprobs",)) -> Scores:
        batch = Batch.from_mapping(batch).to(self.device)
        is_placeholder = batch["input_ids"] == self.model.config.image_token_id
        in_prompt = is_placeholder & batch["attention_mask"] & (batch["loss_mask"].cumsum(1) == 0)
        needs = (in_prompt.any(1) & batch["loss_mask"].any(1)).tolist()
        if any(need and not images for need, images in zip(needs, batch.images, strict=True)):
            raise InputError("A prompt has image tokens but no images. Put them in Batch.images.")
        if self._most_on_any_rank is not None:
            return self._score_in_lockstep(batch, want, self._most_on_any_rank)
        return self._score(batch, want)

    def split(self, batch: Batch, max_tokens: int) -> list[list[int]]:
        """See `Policy.split`. Rows share a prefix only as far as their images are the same."""
        virtual = self._with_virtual_ids(batch) if self._packs_images(batch) else batch
        return super().split(virtual, max_tokens)

    def virtual_ids(self, sequences: Iterable[Sequence[int]], rows: Rows) -> list[list[int]]:
        """Return the sequences with each placeholder pointing into the table of `showing(rows)`.

        :meta private:
        """
        features, size = {}, 1
        for image in _distinct(rows):
            features[image] = range(size, size := size + self.processor.num_features(image))
        virtual, stride = [list(sequence) for sequence in sequences], self.head.out_features
        for token_ids, images in zip(virtual, rows, strict=True):
            places = self.processor.placeholders(token_ids, images)
            for place, k in zip(places, (k for i in images for k in features[i]), strict=True):
                token_ids[place] += k * stride
        return virtual

    @contextmanager
    def showing(self, rows: Rows) -> Iterator[None]:
        """Encode the rows' images, so that `hidden_states` takes their virtual ids in the block.

        :meta private:
        """
        with self.running():
            features = [self._features(image) for image in _distinct(rows)]
        table = torch.cat([torch.zeros_like(features[0][:1]), *features])
        with overridden([(self, "_table", table)]):
            yield

    def image_inputs(self, input_ids: Tensor, images: Sequence[Image]) -> dict[str, Tensor]:
        """Return what else the model's forward pass takes for rows `[B, T]` with these images.

        :meta private:
        """
        self.processor.placeholders(input_ids[0].tolist(), images)
        inputs = self._on_device(self.processor.inputs([images] * len(input_ids)))
        run = inputs.pop("input_ids")[0]
        inputs.pop("attention_mask", None)
        for name in [name for name in inputs if name.endswith("token_type_ids")]:
            # The processor marked the images' own tokens, which are found again by their ids.
            matches = input_ids[..., None] == run
            inputs[name] = (matches * inputs[name][0]).amax(-1)
        return inputs

    def _score(self, batch: Batch, want: Sequence[Quantity]) -> Scores:
        if not self._packs_images(batch):
            return super().score(batch, want)
        with self.showing(batch.images):
            return super().score(self._with_virtual_ids(batch), want)

    def _score_in_lockstep(
        self, batch: Batch, want: Sequence[Quantity], most: Callable[[int], int]
    ) -> Scores:
        """Run the layers as often as any rank does, and give a gradient to the same weights."""
        is_by_row = any(batch.images) and not self._packs_images(batch)
        parts = [batch.select([row]) for row in range(batch.num_rows)] if is_by_row else [batch]
        tokens = torch.zeros(1, 2, dtype=torch.long, device=self.device)
        dummy = Batch.from_mapping({"input_ids": tokens, "loss_mask": tokens + 1})
        passes = [*parts, *[dummy] * (most(len(parts)) - len(parts))]
        unused: list[Tensor] = [w for w in tower_weights(self.transformer) if w.requires_grad]
        # FSDP gathers the first layer differently if its input, as with an image, takes a gradient.
        needs_gradient = bool(unused) and torch.is_grad_enabled()
        with self.transformer.get_input_embeddings().register_forward_hook(
            lambda _, __, embeddings: (
                embeddings.requires_grad_().clone() if needs_gradient else None
            )
        ):
            results = [self._score(part, want).quantities for part in passes]
        unused += [tensor for result in results[len(parts) :] for tensor in result.values()]
        zero = sum(tensor.flatten()[:0].sum().float() for tensor in unused)

        def joined(name: Quantity) -> Tensor:
            columns = [result[name] for result in results[: len(parts)]]
            padded = [nn.functional.pad(c, (0, batch.shape[1] - c.shape[1])) for c in columns]
            return torch.cat(padded) + zero

        return Scores({name: joined(name) for name in want})

    def _run_trunk(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        if self._table is None:
            return super()._run_trunk(token_ids, positions)
        rows, real_ids = token_ids // self.head.out_features, token_ids % self.head.out_features
        text = self.transformer.get_input_embeddings()(real_ids)
        embeddings = torch.where(
            rows[:, None] > 0, self._table.index_select(0, rows).to(text), text
        )
        output = self.transformer.get_decoder()(
            inputs_embeds=embeddings[None], position_ids=positions[None], use_cache=False
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def _packs_images(self, batch: Batch) -> bool:
        return any(batch.images) and self.is_fast_for(int(batch["attention_mask"].sum(1).max()))

    def _with_virtual_ids(self, batch: Batch) -> Batch:
        real = batch["input_ids"]
        virtual = self.virtual_ids(real.tolist(), batch.images)
        return batch.with_columns(input_ids=torch.tensor(virtual, device=real.device))

    def _features(self, image: Image) -> Tensor:
        """Return `[F, hidden]`. Each image has a pass to itself, so no other can affect it."""
        if self._cache is not None and (cached := self._cache.get(image)) is not None:
            return cached.to(self.device)
        inputs = self._on_device(self.processor.inputs([[image]]))
        with torch.set_grad_enabled(torch.is_grad_enabled() and self._cache is None):
            embeddings = decoder_inputs(self.transformer, inputs)["inputs_embeds"]
            features: Tensor = embeddings[inputs["input_ids"] == self.processor.image_token_id]
        if len(features) != self.processor.num_features(image):
            raise InputError(
                f"The image {image} has another number of features than others of its size. "
                "Set model.vision.image_options so that it does not depend on the content."
            )
        if self._cache is not None:
            self._cache.add(image, features)
        return features

    def _on_device(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: value.to(self.device, self.model.dtype if value.is_floating_point() else None)
            for name, value in inputs.items()
        }

    def _score_plain(self, batch: Batch, want: Sequence[Quantity]) -> dict[Quantity, Tensor]:
        if not any(batch.images):
            return super()._score_plain(batch, want)
        scores = []
        for index in range(batch.num_rows):
            row = batch.select([index])
            with self._forwarding(row["input_ids"], row.images[0]):
                scores.append(super()._score_plain(row, want))
        return {name: torch.cat([row[name] for row in scores]) for name in scores[0]}

    @contextmanager
    def _forwarding(self, input_ids: Tensor, images: Sequence[Image]) -> Iterator[None]:
        """Add the images of one row `[1, T]` to the model's forward passes in the block."""
        if not images:
            yield
            return
        # The model would look for an image to fill a placeholder that was sampled. So that token
        # is hidden from it, and given to its embedding layer alone.
        is_sampled = input_ids == self.processor.image_token_id
        is_sampled[0, self.processor.placeholders(input_ids[0].tolist(), images)] = False
        shown = input_ids.masked_fill(is_sampled, 0)
        inputs = {"input_ids": shown, **self.image_inputs(shown, images)}

        def add_images(_: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
            return arguments, keywords | inputs

        def restore(_: Any, arguments: tuple[Tensor]) -> Tensor | None:
            is_row = arguments[0].shape == input_ids.shape
            return torch.where(is_sampled, input_ids, arguments[0]) if is_row else None

        with (
            self.model.register_forward_pre_hook(add_images, with_kwargs=True),
            self.transformer.get_input_embeddings().register_forward_pre_hook(restore),
        ):
            yield

    def _score_packed(
        self, batch: Batch, tree: PrefixTree, hidden: Tensor, want: Sequence[Quantity]
    ) -> dict[Quantity, Tensor]:
        if (batch["input_ids"][batch["loss_mask"]] >= self.head.out_features).any():
            raise InputError("The loss mask covers an image, whose features are not tokens.")
        return super()._score_packed(batch, tree, hidden, want)

    def _find_obstacle(self) -> str | None:
        obstacle = super()._find_obstacle()
        if obstacle or self._processor is None or self._processor.why_not(1):
            return obstacle
        if self._processor.image_token_id >= self.head.out_features:
            return "its image token is outside its vocabulary"
        inputs = self._on_device(self._processor.inputs([[blank_image()]]))
        with dropout_off(self.model):
            return find_image_obstacle(self.transformer, inputs)


def _distinct(rows: Rows) -> list[Image]:
    return list(dict.fromkeys(image for images in rows for image in images))
