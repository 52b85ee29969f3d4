"""How much of the disk a run takes."""

from typing import Any

from thinkrl.algorithms.base import Algorithm
from thinkrl.training.schema import Config


def run_folder_bytes(config: Config, algorithm: Algorithm[Any]) -> int:
    """Return the most that the checkpoints and the saved model take together."""
    train, (weights, state) = config.train, algorithm.saved_bytes()
    num_saved = -(-train.steps // train.save_every) if train.save_every else 0
    # An old checkpoint goes only once the new one is whole.
    num_kept = train.keep_checkpoints + (train.keep_best and config.data.eval is not None) + 1
    return weights + (weights + state) * min(num_saved, num_kept)
