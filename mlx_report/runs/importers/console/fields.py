"""The named numbers in a report, under the keys that the trainers' callbacks use."""

import re

NUMBER = r"[-+]?(?:\d{1,20}(?:\.\d{1,20})?(?:[eE][-+]?\d{1,3})?|(?i:nan|inf))"
_GROUPED = r"\d{1,3}(?:,\d{3}){1,6}"
# After the number comes the end, a unit, or a progress bar that was glued on.
_FIELD = re.compile(
    rf"([A-Za-z][\w/ ]{{0,60}}?)[\s=:]+({_GROUPED}|{NUMBER})(\s?GB|s)?"
    r"(?=$|[\s\"'|;]|[.,](?!\d)|[A-Z][a-z])"
)
_ASSIGNMENT = re.compile(rf"(?<![\w/])([A-Za-z][\w/]{{0,80}})=({_GROUPED}|{NUMBER})(?=,? *$|, )")

_KEYS = {
    "lr": "learning_rate",
    "it/sec": "iterations_per_second",
    "it/s": "iterations_per_second",
    "tokens/sec": "tokens_per_second",
    "tok/s": "tokens_per_second",
    "trained_tok": "trained_tokens",
    "tokens": "trained_tokens",
    "peak_mem": "peak_memory",
    "val_took": "val_time",
    "learning_rate": "learning_rate",
    "trained_tokens": "trained_tokens",
}
_STEMS = {
    "klpo_loss": "loss",
    "chosen_r": "chosen_reward",
    "rejected_r": "rejected_reward",
    "acc": "accuracies",
    "accuracy": "accuracies",
    "margin": "margins",
    "reward": "reward_mean",
    "total_r_mean": "total_rewards_mean",
    "total_r_std": "total_rewards_std",
    "group_r_mean": "grouped_rewards_mean",
    "group_r_std": "grouped_rewards_std",
}

_N = f"({NUMBER})"
_SPREAD = rf":\s+\S{{1,3}}={_N}, \S{{1,3}}={_N}"  # μ and σ, in whatever encoding they arrived
_BLOCK_LINES = {
    rf"\bLoss: {_N}\s*$": ("train_loss",),
    rf"Total Rewards{_SPREAD}": ("train_total_rewards_mean", "train_total_rewards_std"),
    rf"Group Rewards{_SPREAD}": ("train_grouped_rewards_mean", "train_grouped_rewards_std"),
    rf"KL Divergence: {_N}": ("train_kl",),
    rf"KL saturation: {_N}%": ("train_kl_clip_ratio",),
    rf"Avg tokens: {_N}": ("train_average_generated_tokens",),
    rf"Min tokens: {_N}": ("train_min_generated_tokens",),
    rf"Max tokens: {_N}": ("train_max_generated_tokens",),
    rf"Hit limit: {_N}%": ("train_hit_max_tokens_ratio",),
    rf"Clipping:\s+low={_N}, high={_N}, total={_N}": tuple(
        f"train_clip_ratio_{end}" for end in ("low", "high", "total")
    ),
    rf"Learning Rate: {_N}": ("learning_rate",),
    rf"Speed: {_N} it/s, {_N} tok/s": ("iterations_per_second", "tokens_per_second"),
    rf"Memory: {_N}GB": ("peak_memory",),
}
_BLOCK_PATTERNS = {re.compile(pattern): keys for pattern, keys in _BLOCK_LINES.items()}
_REWARD_FUNCTION = re.compile(rf"(?<!\w)(\w{{1,80}}){_SPREAD}, cov={_N}%")


def to_value(text: str) -> float:
    text = text.replace(",", "")
    return int(text) if text.lstrip("+-").isdecimal() and len(text) < 19 else float(text)


def read_line(text: str, *, cut_off: bool) -> tuple[dict[str, float], bool]:
    """The fields after `Iter N:`, and whether all were readable.

    In a line that was `cut_off`, the last number counts only if it is visibly whole.
    """
    values: dict[str, float] = {}
    side = "val" if text.lower().startswith("val") else "train"
    parts, whole = re.split(r",\s+", text), True
    for index, part in enumerate(parts, 1):
        match = _FIELD.match(part)
        key = _key(match[1], side) if match else ""
        if match is None or ("," in match[2] and key != "trained_tokens"):
            whole = whole and (index > 1 and not re.search(r"[\s=]\S*\d", part))
        elif cut_off and index == len(parts) and not _is_whole(key, match):
            whole = False
        else:
            values[key] = to_value(match[2])
    return values, whole


def _key(label: str, side: str) -> str:
    name = "_".join(label.lower().split())
    if name in _KEYS:
        return _KEYS[name]
    stem = name.removeprefix(f"{side}_")
    return f"{side}_{_STEMS.get(stem, stem)}"


def _is_whole(key: str, match: re.Match[str]) -> bool:
    if match[3] or match.end() < len(match.string) - 1:
        return True
    ending = r"e[-+]\d\d$" if key == "learning_rate" else r"\.\d{3}\d*$|nan|inf"
    return re.search(ending, match[2]) is not None


def read_assignments(line: str) -> dict[str, float]:
    """A line of one of mlx-vlm's blocks."""
    found = () if "%|" in line else _ASSIGNMENT.findall(line)  # A progress bar has some too.
    return {name: to_value(value) for name, value in found}


def read_block_line(line: str) -> dict[str, float]:
    """A line of one of mlx-lm-lora's GRPO blocks."""
    if match := _REWARD_FUNCTION.search(line):
        name, mean, spread, coverage = match.groups()
        found = {"mean": float(mean), "std": float(spread), "coverage": float(coverage) / 100}
        return {f"train_{name}_{what}": value for what, value in found.items()}
    for pattern, keys in _BLOCK_PATTERNS.items():
        if match := pattern.search(line):
            scale = 100 if match[0].endswith("%") else 1
            return {k: float(text) / scale for k, text in zip(keys, match.groups(), strict=True)}
    return {}
