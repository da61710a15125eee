"""Our callbacks in mlx-lm's own table."""

from mlx_report.writing.presets import SUPPORT_CALLBACK


def register() -> None:
    """Make mlx-lm's `--report-to` use these callbacks, `tensorboard` included, in this process."""
    from mlx_lm.tuner import callbacks

    callbacks.SUPPORT_CALLBACK.update(SUPPORT_CALLBACK)
