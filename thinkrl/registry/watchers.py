"""What `train.trackers` and `callbacks` can name."""

from thinkrl.registry.base import Registry

TRACKER_REGISTRY = Registry(
    "tracker",
    {
        "mlflow": "thinkrl.training.trackers:MLflowTracker",
        "tensorboard": "thinkrl.training.trackers:TensorBoardTracker",
        "wandb": "thinkrl.training.trackers:WandbTracker",
    },
)
CALLBACK_REGISTRY = Registry("callback", {})
