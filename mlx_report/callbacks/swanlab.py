"""The callback for SwanLab. `integrations/trackers/swanlab.py` talks to the SDK."""

from mlx_report.callbacks.tracker_callback import TrackerCallback


class SwanLabCallback(TrackerCallback):
    """Reports to SwanLab. Its run opens at the start, not in the constructor."""

    _tracker = "swanlab"
