"""Grouping of metric keys into charts, and of charts into the sections of the HTML page."""

import re
from collections import defaultdict
from collections.abc import Iterable

from mlx_report.utils.metrics import infer_mode, infer_split

# A chart goes into the first section whose pattern matches its title.
_SECTION_PATTERNS = {
    "Machine": r"^system/",
    "Loss": r"^(loss|answer_loss|answer_accuracy|score|perplexity|nll|token_accuracy)$",
    "Preferences": r"^(chosen|rejected|margins?|accuracies|rewards? chosen)|chosen and rejected",
    "Policy": r"^kl|clip_ratio|entropy|advantage",
    "Generation": r"generated_tokens|hit_max|completion",
    "Rewards": r"reward|_(mean|std|coverage)$",
    "Optimization": r"learning_rate|grad_norm|epoch|optimizer_step$",
    "Speed": r"per_second|time|tokens",
    "Memory": r"memory",
    "Other": r"",
}
_SECTION_ORDER = [
    "Loss",
    "Preferences",
    "Rewards",
    "Policy",
    "Generation",
    "Optimization",
    "Speed",
    "Memory",
    "Other",
    "Machine",
]
# Keys that are best read side by side, and the title of the chart that they share.
_SHARED_CHART_TITLES = {
    r"(.*)(?:chosen|rejected)(.*)": r"\1chosen and rejected\2",
    r"clip_ratio_(?:low|high|total)": "clip_ratio",
    r"(?:average|min|max)_generated_tokens": "generated_tokens",
    r"(?:peak|active|cache)_memory": "memory (GB)",
    r"system/(?:active_memory|cache_memory|working_set_limit)": "system/MLX memory (GB)",
}
# Keys that describe the training process, and not the quality of the model.
_PROCESS_KEY_PATTERN = (
    r"^system/|^lr$|learning_rate|grad_norm|^epoch$|_step$|per_second|/s$|time|tokens|memory|^total_"
    r"|_(parameters|examples|batches|fraction|length)$|^progress$"
)


def _get_chart_title(key: str) -> str:
    """Return the title of a key's chart. A metric's training and validation keys share one."""
    if key in ("val_time", "val_tokens"):
        return key
    stem = re.sub(r"^(train|training|val|valid|validation|eval)[_/](?=.)", "", key)
    for pattern, title in _SHARED_CHART_TITLES.items():
        if match := re.fullmatch(pattern, stem):
            return match.expand(title)
    return stem


def select_quality_keys(keys: Iterable[str]) -> list[str]:
    """Select the keys that measure the model's quality, as opposed to speed, memory or progress.

    Keys whose better direction is known come first.
    """
    selected = [key for key in keys if infer_mode(key) or not re.search(_PROCESS_KEY_PATTERN, key)]
    return sorted(selected, key=lambda key: infer_mode(key) is None)


def group_keys(keys: Iterable[str]) -> dict[str, dict[str, list[str]]]:
    """Group metric keys by section, and within a section by chart title.

    The loss chart comes first, and in each chart the validation keys come last.
    """

    def sort_key(key: str) -> tuple[bool, bool]:
        return _get_chart_title(key) != "loss", infer_split(key) == "validation"

    sections: dict[str, dict[str, list[str]]] = {name: defaultdict(list) for name in _SECTION_ORDER}
    for key in sorted(keys, key=sort_key):
        title = _get_chart_title(key)
        sections[_find_section(title)][title].append(key)
    return {name: charts for name, charts in sections.items() if charts}


def _find_section(title: str) -> str:
    return next(name for name, pattern in _SECTION_PATTERNS.items() if re.search(pattern, title))
