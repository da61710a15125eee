"""`TensorBoardLogger`."""

import mlx.core as mx

from mlx_report import TensorBoardLogger, find_runs
from tests.support import readback


def test_the_logger_writes_tensorboard_events_and_a_run():
    logger = TensorBoardLogger("out")
    logger.log("loss", mx.array(0.5), 1)
    logger.log_dict({"loss": 0.25, "lr": 1}, 2)
    logger.log_visuals("picture", mx.zeros((3, 4, 4)), 2)
    logger.flush()
    assert readback.tensorboard(logger.path) == {"loss": [(1, 0.5), (2, 0.25)], "lr": [(2, 1)]}
    logger.close()
    assert readback.tensorboard_events("out").Tags()["images"] == ["picture"]
    assert find_runs("out")[0].status == "finished"
