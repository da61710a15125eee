"""The callback for Weights & Biases. `integrations/trackers/wandb.py` talks to the SDK."""

from mlx_report.callbacks.tracker_callback import TrackerCallback


class WandBCallback(TrackerCallback):
    """Reports to Weights & Biases. The W&B run opens with ours, not in the constructor."""

    _tracker = "wandb"
