"""Whether a vLLM server can be told to report its choices of experts, for router replay.

vLLM refuses to start with the flag wherever it cannot. This module does not import torch.
"""

import json
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

REPORT_EXPERTS = "--enable-return-routed-experts"

# The names under which vLLM looks for the number of experts.
_EXPERT_COUNTS = ("num_experts", "moe_num_experts", "n_routed_experts", "num_local_experts")
# Each may rule the reports out, or means that the user has decided.
_LEFT_TO_THE_USER = (
    REPORT_EXPERTS,
    "--no-enable-return-routed-experts",
    "--aux-output-config",
    "--config",
    "--decode-context-parallel-size",
    "--hf-config-path",
    "--hf-overrides",
    "--model-impl",
    "--moe-backend",
    "--no-enable-prefix-caching",
    "--pipeline-parallel-size",
    "--prefill-context-parallel-size",
    "--quantization",
    "--speculative-config",
    "-dcp",
    "-pcp",
    "-pp",
    "-q",
    "-sc",
)


def flag_names(arguments: Sequence[str]) -> set[str]:
    """Return the flags among a command's arguments, without their values and nested keys."""
    names = (word.partition("=")[0].partition(".")[0].replace("_", "-") for word in arguments)
    return {name for name in names if name.startswith("-")}


def allows_reports(arguments: Sequence[str]) -> bool:
    """Return whether the flag can be added to these arguments of `vllm serve`."""
    # vLLM accepts any unambiguous start of a flag.
    return not any(
        own.startswith(flag) for flag in flag_names(arguments) for own in _LEFT_TO_THE_USER
    )


def is_unquantized_mixture(model: str, arguments: Sequence[str]) -> bool:
    """Return whether a folder or a hub id is one. Some quantised kernels hide their routing."""
    config = _read_config(model, arguments)
    parts = [config, config.get("text_config") or {}]
    is_quantized = any(part.get("quantization_config") for part in parts)
    return not is_quantized and any(parts[-1].get(k) or config.get(k) for k in _EXPERT_COUNTS)


def _read_config(model: str, arguments: Sequence[str]) -> Mapping[str, Any]:
    """It is empty if it cannot be read. vLLM then says what is wrong with the model."""
    import httpx
    from huggingface_hub import hf_hub_download

    words = [part for word in arguments for part in word.split("=", 1)]
    revision = dict(pairwise(words)).get("--revision")
    try:
        path = Path(model).expanduser() / "config.json"
        if not path.parent.exists():
            path = Path(hf_hub_download(model, "config.json", revision=revision))
        config = json.loads(path.read_bytes())
    except (OSError, ValueError, httpx.HTTPError):
        return {}
    return config if isinstance(config, dict) else {}
