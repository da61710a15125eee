"""Evaluating adapters whose held-out data are versions of the same rows."""

from mlx_report.data.rows import Row
from mlx_report.data.splits import read_split
from mlx_report.evaluation.datasets import Selection
from mlx_report.runs.weights import Weights
from mlx_report.utils.formatting import format_count
from mlx_report.utils.messages import UsageError, warn
from mlx_report.utils.training_config import TrainingConfig

_MIN_SHARED_PROMPTS = 0.5  # as a share of the smaller file


def use_corrected_rows(
    configs: dict[Weights, TrainingConfig], selection: Selection
) -> dict[Weights, TrainingConfig]:
    """Give all adapters the last one's data, where theirs have mostly the same prompts.

    A corrected answer makes another row. Scoring every model against the corrected answers keeps
    such rows in the comparison.
    """
    latest = list(configs.values())[-1]
    if len({config.data for config in configs.values()}) == 1:
        return configs
    latest_rows = _read_answers_by_prompt(latest, selection)
    replaced = set()
    for data, config in {config.data: config for config in configs.values()}.items():
        rows = {} if data == latest.data else _read_answers_by_prompt(config, selection)
        shared = rows.keys() & latest_rows.keys()
        is_version = shared and len(shared) >= _MIN_SHARED_PROMPTS * min(
            len(rows), len(latest_rows)
        )
        if is_version and rows != latest_rows:
            replaced.add(data)
            corrected = format_count(sum(rows[key] != latest_rows[key] for key in shared), "answer")
            warn(
                f"using the held-out rows of {latest.data}, which differ from {data} in {corrected}"
            )
    return {
        adapter: config.with_changes(data=latest.data) if config.data in replaced else config
        for adapter, config in configs.items()
    }


def _read_answers_by_prompt(config: TrainingConfig, selection: Selection) -> dict[int, int]:
    """Return the hash of each held-out answer by that of its prompt. Unreadable data give none."""
    if config.hf_dataset or config.training_mode in (None, "pictures"):
        return {}
    try:
        source = selection.read(config, lambda split: read_split(config, split, None))
        identities = [
            Row.from_source(source, index).identity() for index in range(len(source.rows))
        ]
    except (KeyError, TypeError, UsageError):  # The evaluation itself reports these.
        return {}
    return {identity.prompt: identity.answer for identity in identities}
