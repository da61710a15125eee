"""What a base model is, whatever its path."""

import msgspec

_PARTS = {
    "weights": "weights",
    "sums": "weights",
    "config": "configuration",
    "template": "chat template",
    "tokenizer": "tokenizer",
}


class BaseFingerprint(msgspec.Struct, frozen=True, omit_defaults=True):
    """A checksum of each part. One that was not recorded is None, and differs from none.

    Attributes:
        sums: The weaker checksum of the weights that is all that version 0.2 recorded.
        hub_name: Its name on the Hub, if it came from there.
    """

    weights: str | None = None
    sums: str | None = None
    config: str | None = None
    template: str | None = None
    tokenizer: str | None = None
    hub_name: str | None = None


def find_base_differences(*bases: BaseFingerprint, ignore_tokenization: bool = False) -> list[str]:
    """In words. `ignore_tokenization` leaves out the parts that only turn text into tokens."""
    parts = ("weights", "sums", "config") if ignore_tokenization else _PARTS
    differing = (part for part in parts if len({getattr(b, part) for b in bases} - {None}) > 1)
    return list(dict.fromkeys(_PARTS[part] for part in differing))
