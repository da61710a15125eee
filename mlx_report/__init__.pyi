# The exported names. Type checkers read this file, and so does `__init__.py`.

from .api.fine_tune import fine_tune as fine_tune
from .api.runs import Run as Run
from .api.runs import find_runs as find_runs
from .core.callback import StopTraining as StopTraining
from .core.callback import TrainingCallback as TrainingCallback
from .core.formatting import human_readable_time as human_readable_time
from .core.formatting import pretty_int as pretty_int
from .core.messages import UsageError as UsageError
from .core.ranks import get_rank as get_rank
from .core.ranks import get_world_size as get_world_size
from .core.status import Status as Status
from .loop.device import copy_data_to_device as copy_data_to_device
from .loop.meters import AverageMeter as AverageMeter
from .loop.meters import DurationMeter as DurationMeter
from .loop.meters import IterationMeter as IterationMeter
from .loop.meters import RunningMeter as RunningMeter
from .loop.meters import ThroughputMeter as ThroughputMeter
from .loop.numerics import check_and_fix_inf_nan as check_and_fix_inf_nan
from .loop.progress import ProgressMeter as ProgressMeter
from .loop.seeds import set_seeds as set_seeds
from .loop.summary import model_summary as model_summary
from .media import Audio as Audio
from .media import Histogram as Histogram
from .media import Image as Image
from .media import Table as Table
from .media import Text as Text
from .media import Video as Video
from .media.per_example import PerExample as PerExample
from .protection.guards import BestCheckpoint as BestCheckpoint
from .protection.guards import DivergenceGuard as DivergenceGuard
from .protection.guards import EarlyStopping as EarlyStopping
from .protection.protector import Protector as Protector
from .store.checkpoints import get_resume_checkpoint as get_resume_checkpoint
from .store.record import Record as Record
from .store.record import RunInfo as RunInfo
from .trackers.protocol import Tracker as Tracker
from .trainers.mlx_lm.registration import register as register
from .writing.presets import SUPPORT_CALLBACK as SUPPORT_CALLBACK
from .writing.presets import SwanLabCallback as SwanLabCallback
from .writing.presets import TensorBoardCallback as TensorBoardCallback
from .writing.presets import WandBCallback as WandBCallback
from .writing.presets import get_reporting_callbacks as get_reporting_callbacks
from .writing.reporter import Reporter as Reporter
from .writing.tensorboard_logger import TensorBoardLogger as TensorBoardLogger

__version__: str
