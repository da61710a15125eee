"""Which keys share a chart, and which charts share a heading."""

import re
from collections import defaultdict
from collections.abc import Iterable

from mlx_report.utils.metrics import infer_mode, infer_split

_SECTIONS = {  # The first that matches a chart's title takes it.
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
_ORDER = ["Loss", "Preferences", "Rewards", "Policy", "Generation", "Optimization", "Speed"]
_ORDER += ["Memory", "Other", "Machine"]
_TOGETHER = {  # keys that mean most side by side: the title of their chart
    r"(.*)(?:chosen|rejected)(.*)": r"\1chosen and rejected\2",
    r"clip_ratio_(?:low|high|total)": "clip_ratio",
    r"(?:average|min|max)_generated_tokens": "generated_tokens",
    r"(?:peak|active|cache)_memory": "memory (GB)",
    r"system/(?:active_memory|cache_memory|working_set_limit)": "system/MLX memory (GB)",
}
_BOOKKEEPING = (
    r"^system/|^lr$|learning_rate|grad_norm|^epoch$|_step$|per_second|/s$|time|tokens|memory|^total_"
    r"|_(parameters|examples|batches|fraction|length)$|^progress$"
)


def chart_title(key: str) -> str:
    stem = re.sub(r"^(train|training|val|valid|validation|eval)[_/](?=.)", "", key)
    if key in ("val_time", "val_tokens"):
        return key
    for pattern, title in _TOGETHER.items():
        if match := re.fullmatch(pattern, stem):
            return match.expand(title)
    return stem


def result_keys(keys: Iterable[str]) -> list[str]:
    """The keys that say how good the weights are, and not how the training went. Plainest first."""
    results = [key for key in keys if infer_mode(key) or not re.search(_BOOKKEEPING, key)]
    return sorted(results, key=lambda key: infer_mode(key) is None)


def group_keys(keys: Iterable[str]) -> dict[str, dict[str, list[str]]]:
    """Keys by chart title, by section."""
    sections: dict[str, dict[str, list[str]]] = {name: defaultdict(list) for name in _ORDER}
    for key in sorted(
        keys, key=lambda key: (chart_title(key) != "loss", infer_split(key) == "validation")
    ):
        title = chart_title(key)
        section = next(name for name, pattern in _SECTIONS.items() if re.search(pattern, title))
        sections[section][title].append(key)
    return {name: charts for name, charts in sections.items() if charts}
