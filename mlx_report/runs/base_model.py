"""Identify a base model by its contents, wherever it is stored."""

import msgspec

_PART_NAMES = {
    "weights": "weights",
    "sums": "weights",
    "config": "configuration",
    "template": "chat template",
    "tokenizer": "tokenizer",
}
_NETWORK_PARTS = ("weights", "sums", "config")


class BaseFingerprint(msgspec.Struct, frozen=True, omit_defaults=True):
    """A checksum of each part of a base model. A part that was not recorded is None.

    Attributes:
        sums: A weaker checksum of the weights, and the only one that version 0.2 recorded.
        hub_name: The model's name on the Hugging Face Hub, if it came from there.
    """

    weights: str | None = None
    sums: str | None = None
    config: str | None = None
    template: str | None = None
    tokenizer: str | None = None
    hub_name: str | None = None


def find_base_differences(*bases: BaseFingerprint, ignore_tokenization: bool = False) -> list[str]:
    """Return the readable names of the parts in which base models differ.

    A part that was not recorded never counts as different.

    Args:
        ignore_tokenization: Skip the tokenizer and the chat template.
    """
    parts = _NETWORK_PARTS if ignore_tokenization else _PART_NAMES
    differences = []
    for part in parts:
        checksums = {getattr(base, part) for base in bases} - {None}
        if len(checksums) > 1 and _PART_NAMES[part] not in differences:
            differences.append(_PART_NAMES[part])
    return differences
