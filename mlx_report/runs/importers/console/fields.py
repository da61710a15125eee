"""Parse the named numbers in a printed report, into the keys that the trainers' callbacks use."""

import re

NUMBER = r"[-+]?(?:\d{1,20}(?:\.\d{1,20})?(?:[eE][-+]?\d{1,3})?|(?i:nan|inf))"
_GROUPED_NUMBER = r"\d{1,3}(?:,\d{3}){1,6}"
# After the number comes the end, a unit, or a progress bar that was glued on.
_FIELD = re.compile(
    rf"([A-Za-z][\w/ ]{{0,60}}?)[\s=:]+({_GROUPED_NUMBER}|{NUMBER})(\s?GB|s)?"
    r"(?=$|[\s\"'|;]|[.,](?!\d)|[A-Z][a-z])"
)
_ASSIGNMENT = re.compile(
    rf"(?<![\w/])([A-Za-z][\w/]{{0,80}})=({_GROUPED_NUMBER}|{NUMBER})(?=,? *$|, )"
)

# Labels that stand for a whole key.
_KEYS_BY_LABEL = {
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
# Labels that stand for the part of a key after `train_` or `val_`.
_SUFFIXES_BY_LABEL = {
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

_NUM = f"({NUMBER})"
# The symbols for the mean and the standard deviation may arrive in any encoding.
_MEAN_AND_STD = rf":\s+\S{{1,3}}={_NUM}, \S{{1,3}}={_NUM}"
# The lines of mlx-lm-lora's GRPO blocks, each with the keys of the numbers that it captures.
_BLOCK_LINES = {
    rf"\bLoss: {_NUM}\s*$": ("train_loss",),
    rf"Total Rewards{_MEAN_AND_STD}": ("train_total_rewards_mean", "train_total_rewards_std"),
    rf"Group Rewards{_MEAN_AND_STD}": ("train_grouped_rewards_mean", "train_grouped_rewards_std"),
    rf"KL Divergence: {_NUM}": ("train_kl",),
    rf"KL saturation: {_NUM}%": ("train_kl_clip_ratio",),
    rf"Avg tokens: {_NUM}": ("train_average_generated_tokens",),
    rf"Min tokens: {_NUM}": ("train_min_generated_tokens",),
    rf"Max tokens: {_NUM}": ("train_max_generated_tokens",),
    rf"Hit limit: {_NUM}%": ("train_hit_max_tokens_ratio",),
    rf"Clipping:\s+low={_NUM}, high={_NUM}, total={_NUM}": tuple(
        f"train_clip_ratio_{end}" for end in ("low", "high", "total")
    ),
    rf"Learning Rate: {_NUM}": ("learning_rate",),
    rf"Speed: {_NUM} it/s, {_NUM} tok/s": ("iterations_per_second", "tokens_per_second"),
    rf"Memory: {_NUM}GB": ("peak_memory",),
}
_BLOCK_PATTERNS = {re.compile(pattern): keys for pattern, keys in _BLOCK_LINES.items()}
_REWARD_FUNCTION = re.compile(rf"(?<!\w)(\w{{1,80}}){_MEAN_AND_STD}, cov={_NUM}%")


def parse_number(text: str) -> float:
    """Parse a number that may have thousands separators. An integer stays one if it fits int64."""
    text = text.replace(",", "")
    is_integer = text.lstrip("+-").isdecimal() and len(text) < 19
    return int(text) if is_integer else float(text)


def parse_report_line(text: str, *, cut_off: bool) -> tuple[dict[str, float], bool]:
    """Parse the fields after `Iter N:`, and return them with whether all were readable.

    Args:
        cut_off: The line may be truncated, so its last number counts only if visibly complete.
    """
    values: dict[str, float] = {}
    split = "val" if text.lower().startswith("val") else "train"
    parts = re.split(r",\s+", text)
    is_readable = True
    for position, part in enumerate(parts, 1):
        match = _FIELD.match(part)
        key = _label_to_key(match[1], split) if match else ""
        # Only a count of tokens has separators. In any other number, it is a decimal comma.
        if match is None or ("," in match[2] and key != "trained_tokens"):
            if position == 1 or re.search(r"[\s=]\S*\d", part):  # Later parts may be plain text.
                is_readable = False
        elif cut_off and position == len(parts) and not _is_number_complete(key, match):
            is_readable = False
        else:
            values[key] = parse_number(match[2])
    return values, is_readable


def _label_to_key(label: str, split: str) -> str:
    name = "_".join(label.lower().split())
    if name in _KEYS_BY_LABEL:
        return _KEYS_BY_LABEL[name]
    suffix = name.removeprefix(f"{split}_")
    return f"{split}_{_SUFFIXES_BY_LABEL.get(suffix, suffix)}"


def _is_number_complete(key: str, match: re.Match[str]) -> bool:
    """Return whether a unit or more text follows a number, or it has all its usual digits."""
    if match[3] or match.end() < len(match.string) - 1:
        return True
    ending = r"e[-+]\d\d$" if key == "learning_rate" else r"\.\d{3}\d*$|nan|inf"
    return re.search(ending, match[2]) is not None


def parse_vlm_block_line(line: str) -> dict[str, float]:
    """Parse the `name=value` pairs in a line of one of mlx-vlm's blocks."""
    if "%|" in line:  # A progress bar has such pairs too.
        return {}
    return {name: parse_number(value) for name, value in _ASSIGNMENT.findall(line)}


def parse_grpo_block_line(line: str) -> dict[str, float]:
    """Parse a line of one of mlx-lm-lora's GRPO blocks. Percentages become fractions."""
    if match := _REWARD_FUNCTION.search(line):
        name, mean, std, coverage = match.groups()
        return {
            f"train_{name}_mean": float(mean),
            f"train_{name}_std": float(std),
            f"train_{name}_coverage": float(coverage) / 100,
        }
    for pattern, keys in _BLOCK_PATTERNS.items():
        if match := pattern.search(line):
            scale = 100 if match[0].endswith("%") else 1
            numbers = [float(text) / scale for text in match.groups()]
            return dict(zip(keys, numbers, strict=True))
    return {}
