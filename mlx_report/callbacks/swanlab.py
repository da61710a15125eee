"""The callback for SwanLab. `integrations/trackers/swanlab.py` talks to the SDK."""

from mlx_report.callbacks.tracker_callback import TrackerCallback


class SwanLabCallback(TrackerCallback):
    """Reports to SwanLab. The SwanLab run opens with ours, not in the constructor."""

    _tracker = "swanlab"
