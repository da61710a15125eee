"""Masking of whatever looks like a credential, by its name or by its form."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

MASK = "***"
_SHORTEST_KNOWN = 8  # Hunting for shorter values would mask ordinary words.

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_WORDS = {
    *("apikey", "authorization", "cookie", "credential", "credentials", "passphrase", "passwd"),
    *("password", "secret", "secrets"),
}
_SECRET_ENDINGS = ("apikey", "accesskey", "accesstoken", "authtoken", "hftoken")
_KEY_OWNERS = {
    *("access", "account", "anthropic", "api", "auth", "aws", "client", "encryption", "hf"),
    *("gemini", "github", "google", "hub", "service"),
    *("license", "openai", "private", "signing", "ssh", "swanlab", "wandb"),
}
# `eos_token` and its kin are vocabulary, not credentials.
_TOKEN_ROLES = {
    *("audio", "bos", "cls", "end", "eod", "eos", "eot", "first", "image", "last", "mask", "next"),
    *("max", "min", "n", "new", "num"),
    *("pad", "per", "sep", "special", "start", "stop", "think", "unk", "video", "vision"),
}
_CREDENTIAL = re.compile(
    r"""
    \b(?: hf_[A-Za-z0-9]{20,} | sk-[\w-]{20,} | gh[pousr]_\w{20,} | github_pat_\w{20,}
        | glpat-[\w-]{20,} | xox[abprs]-[\w-]{10,} | A[KS]IA[A-Z0-9]{16} | AIza[\w-]{30,}
        | wandb_v1_\w{20,} | eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,} )
    | (?:(?<=Bearer\ )|(?<=:\ Basic\ ))[\w.~+/=-]{8,}
    | (?<=://)(?!git@)[^/\s@]+(?=@)
    | -----BEGIN\ [A-Z ]*PRIVATE\ KEY-----.*
    """,
    re.VERBOSE | re.DOTALL,
)
# `name=value` or `"name": "value"`, in a URL, a flag or a piece of JSON.
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])([\w-]{1,64})(=["']?|["']\s*:\s*["'])(?=((?<=["'])[^"']+|[^\s&"',;]+))"""
)


def is_secret_name(name: str) -> bool:
    words = [word.lower() for word in _WORDS.findall(name)]
    owners = [None, *words]
    return any(
        word in _SECRET_WORDS
        or word.endswith(_SECRET_ENDINGS)
        or (word in ("key", "keys", "token") and owner in _KEY_OWNERS)
        for owner, word in zip(owners, words, strict=False)
    ) or _ends_like_a_secret(owners)


def _ends_like_a_secret(words: list[str | None]) -> bool:
    owner, last = [None, *words][-2:]
    return (
        last in ("auth", "pat", "signature", "headers")
        or (last == "token" and owner not in _TOKEN_ROLES)
        or (last == "key" and owner is None)
        or (last == "pass" and owner in ("db", "smtp", "proxy", "user"))
    )


class Masker:
    """Masks secrets. Those named in the config or the environment are also found elsewhere."""

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        named = {*_named_secrets(config or {}), *_named_secrets(os.environ)}
        self._known = sorted(named, key=len, reverse=True)

    def text(self, text: str) -> str:
        for secret in self._known:
            text = text.replace(secret, MASK)
        for match in reversed(list(_ASSIGNMENT.finditer(text))):
            if is_secret_name(match[1]):
                text = text[: match.start(3)] + MASK + text[match.end(3) :]
        return _CREDENTIAL.sub(MASK, text)

    def settings(self, value: Any, name: str = "") -> Any:
        """A copy of plain JSON values, masked at any depth."""
        if is_secret_name(name) and value not in (None, "") and not isinstance(value, bool):
            return MASK
        if isinstance(value, Mapping):
            return {key: self.settings(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return self.command(value)
        return self.text(value) if isinstance(value, str) else value

    def command(self, words: Sequence[Any]) -> list[Any]:
        """Mask a list in which a flag such as `--token` may name the word after it."""
        flags = [word if re.fullmatch(r"--?[\w-]+", str(word)) else "" for word in words]
        return [
            word if flag.startswith("--") else self.settings(word, str(before))
            for before, flag, word in zip(["", *flags], map(str, flags), words, strict=False)
        ]


def _named_secrets(settings: Mapping[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _named_secrets(value)
        elif isinstance(value, str) and len(value) >= _SHORTEST_KNOWN and is_secret_name(name):
            yield value
