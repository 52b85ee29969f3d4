"""Comparing saved models by their outputs, with only a layer at a time widened to float32."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate.utils.modeling import clean_device_map
from torch import Tensor, nn
from transformers import PreTrainedModel

from thinkrl.data.processor import blank_image
from thinkrl.models.config import ModelConfig
from thinkrl.models.experts.finding import find_experts, takes_choices
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.patching import checkpointable_layers

_HALF = {torch.bfloat16: "bfloat16", torch.float16: "float16"}
_RANDOM_ROWS, _RANDOM_LENGTH = 3, 16


def open_saved(folder: Path, trust_remote_code: bool, **settings: Any) -> ModelSource:
    """Open a model for the CPU. By default it is in its files' precision, and so is only mapped."""
    own = {"name": str(folder.absolute()), "device": "cpu", "trust_remote_code": trust_remote_code}
    source = ModelSource.open(ModelConfig.parse({**own, "dtype": "float32", **settings}), "RUN")
    if "dtype" in settings or (stored := precision_of(source)) == "float32":
        return source
    return open_saved(folder, trust_remote_code, **settings, dtype=stored)


def precision_of(source: ModelSource) -> str:
    """Return the dtype that a model's config states."""
    config = source.architecture
    stated = config.dtype or config.get_text_config().dtype
    return _HALF.get(getattr(torch, stated) if isinstance(stated, str) else stated, "float32")


def load_plain(source: ModelSource) -> PreTrainedModel:
    """Load a model without an adapter. Experts are converted as they load, so they go to disk."""
    is_language = source.head_kind == "language"
    skeleton = source.skeleton(source.language_class, source.architecture) if is_language else None
    experts = {} if skeleton is None else find_experts(skeleton)
    if skeleton is not None and any(map(takes_choices, experts.values())):
        settings: dict[str, Any] = source.settings.model_dump(
            include={"dtype", "trust_remote_code"}
        )
        inside = tuple(f"{name}." for name in experts)
        names = (*skeleton.state_dict(), *dict(skeleton.named_buffers()))
        # accelerate fails on an entry that lies inside another, as it would under a default.
        places = clean_device_map({n: "disk" if n.startswith(inside) else "cpu" for n in names})
        settings |= {"device": "auto", "device_map": dict(places)}
        source = open_saved(Path(source.location), **settings)
    return source.load(source.head_kind, trainable=False)


class Probe:
    """A fixed input: random tokens, an image if asked for, and any real completions.

    Args:
        source: The model.
        texts: Token sequences, each with how many of its last tokens are a completion.
        with_image: Whether the vision tower is to be run too.
    """

    def __init__(
        self, source: ModelSource, texts: Sequence[tuple[list[int], int]], *, with_image: bool
    ) -> None:
        vocab_size = source.architecture.get_text_config().vocab_size
        shape, seeded = (_RANDOM_ROWS, 1, _RANDOM_LENGTH), torch.Generator().manual_seed(0)
        rows = [
            {"input_ids": row} for row in torch.randint(vocab_size // 2, shape, generator=seeded)
        ]
        if with_image and source.processor is not None:
            rows.append(source.processor.inputs([[blank_image()]]))
        self._inputs = [(row, _RANDOM_LENGTH) for row in rows]
        self._inputs += [({"input_ids": torch.tensor([ids[:-1]])}, count) for ids, count in texts]
        self.num_text_tokens = sum(count for _, count in texts)

    @torch.no_grad()
    def __call__(self, model: PreTrainedModel) -> Tensor:
        """Return the outputs in float32. The last `num_text_tokens` are those of the texts."""
        with _in_float32(model):
            outputs = (
                model(**row, use_cache=False).logits[0, -n:].clone() for row, n in self._inputs
            )
            return torch.cat(list(outputs))


@contextmanager
def _in_float32(model: nn.Module) -> Iterator[None]:
    """Widen each layer while it runs, and the few other weights throughout."""
    layers, widened = checkpointable_layers(model), list[ExitStack]()

    def before(layer: nn.Module, _: object) -> None:
        widened.append(ExitStack())
        widened[-1].enter_context(_widened(layer.parameters()))

    with ExitStack() as stack:
        in_layers = {weight for layer in layers for weight in layer.parameters()}
        stack.enter_context(_widened(w for w in model.parameters() if w not in in_layers))
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(before))
            stack.enter_context(layer.register_forward_hook(lambda *_: widened.pop().close()))
        yield


@contextmanager
def _widened(weights: Iterable[nn.Parameter]) -> Iterator[None]:
    stored = {weight: weight.data for weight in weights if weight.dtype in _HALF}
    for weight, data in stored.items():
        weight.data = data.float()
    try:
        yield
    finally:
        for weight, data in stored.items():
            weight.data = data
