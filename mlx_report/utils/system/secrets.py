"""Masking of whatever looks like a credential, by its name or by its form."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mlx_report.utils.formatting import split_words

MASK = "***"
DESKTOP = "desktop"  # the one target of notices that is no secret
_SHORTEST_KNOWN = 8  # Hunting for shorter values would mask ordinary words.
_UNMISTAKABLE = 16  # From this length on, a value is masked even inside a longer word.

_SECRET_WORDS = set(
    """
    apikey authorization cookie credential credentials passphrase passwd password pwd secret secrets
    webhook webhooks
    """.split()
)
_SECRET_ENDINGS = ("apikey", "accesskey", "accesstoken", "authtoken", "hftoken")
_KEY_OWNERS = set(
    """
    access account anthropic api auth aws client encryption hf gemini github google hub service
    license openai private signing ssh swanlab wandb
    """.split()
)
# `eos_token` and its kin are vocabulary, not credentials.
_TOKEN_ROLES = set(
    """
    audio bos cls end eod eos eot first image last mask next max min n new num pad per sep special
    start stop think unk video vision
    """.split()
)
_PASS_ROLES = {None, *"backward first forward high low multi one per second single two".split()}
_CREDENTIAL = re.compile(
    r"""
    (?<![\w-])
      (?: hf_[A-Za-z0-9]{20,} | gh[pousr]_\w{20,} | github_pat_\w{20,} | glpat-[\w-]{20,}
        | xox[abprs]-[\w-]{10,} | A[KS]IA[A-Z0-9]{16} | AIza[\w-]{30,} | wandb_v1_\w{20,}
        | eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,}
        # A model's name can begin like this too, but is made of short words.
        | sk-(?=[\w-]*?[A-Za-z0-9]{16})[\w-]{20,} )
    | (?:(?<=Bearer\ )|(?<=:\ Basic\ ))[\w.~+/=-]{8,}
    # A URL's password may hold / and @. What looks like one after a dotted host may be a port.
    | (?<=://) (?![\w-]+\.[\w.-]+:\d{1,5}/ | localhost:\d) [^\s:/@]* : [^\s"']{1,512} (?=@)
    | (?<=://) (?!git@) [^/\s@]+ (?=@)
    | (?<![\w/:.@%+-]) (?!mailto:) [\w.%+-]+ : (?!//) [^\s"']{1,512} (?=@(?!sha\d)[A-Za-z0-9\[])
    | -----BEGIN\ [A-Z ]*PRIVATE\ KEY-----.*
    """,
    re.VERBOSE | re.DOTALL,
)
_URL = re.compile(r"""(?P<host>\b\w{1,32}://[^\s/?#"']+)(?P<path>[^\s?#"']*)(?P<query>[^\s"']*)""")
# Whoever has a webhook's address can post to it.
_WEBHOOK = re.compile(r"[/.](?:web)?hook(?:s|b2)?[/.]|/bot\d+:|//(?:ntfy\.sh|hc-ping\.com)/")
# What signs a URL: a long value, or one under these names.
_SIGNATURE = re.compile(r"(?i)([?&#](?:sig|code|hmac|hash|policy)=)[^&]+|(=)[^&]{24,}")
# `name=value` or `"name": "value"`, in a URL, a flag or a piece of JSON.
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])([\w-]{1,64})(=["']?|["']\s*:\s*["'])(?=((?<=["'])[^"']+|[^\s&"',;]+))"""
)


def is_secret_name(name: str) -> bool:
    words = split_words(name)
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
        last in ("auth", "pat", "signature", "headers", "dsn", "notify")
        or (last == "login" and owner in _KEY_OWNERS)
        or (last == "token" and owner not in _TOKEN_ROLES)
        or (last == "key" and owner is None)
        or (last == "pass" and owner not in _PASS_ROLES)
    )


class Masker:
    """Masks secrets. Those named in the config or the environment are also found elsewhere."""

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        self._known: list[str] = []
        self.learn({name: value for name, value in os.environ.items() if name != "PWD"})
        self.learn(config or {})

    def learn(self, config: Mapping[str, Any]) -> None:
        self._known = sorted({*self._known, *_named_secrets(config)}, key=len, reverse=True)

    def mask_text(self, text: str) -> str:
        if os.path.exists(text):  # noqa: PTH110 - `Path` raises for a long name.
            return text  # A local model or data set, which could not be loaded by another name.
        for secret in self._known:
            text = _without(secret, text)
        text = _URL.sub(_masked_url, _CREDENTIAL.sub(MASK, text))
        for match in reversed(list(_ASSIGNMENT.finditer(text))):
            if is_secret_name(match[1]) and match[3] != DESKTOP:
                text = text[: match.start(3)] + MASK + text[match.end(3) :]
        return text

    def mask_settings(self, value: Any, name: str = "") -> Any:
        """A copy of plain JSON values, masked at any depth."""
        if name == "notify" and isinstance(value, list):
            return [self.mask_settings(target, name) for target in value]
        if (
            is_secret_name(name)
            and value not in (None, "", DESKTOP)
            and not isinstance(value, bool)
        ):
            return MASK
        if isinstance(value, Mapping):
            return {key: self.mask_settings(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return self.mask_command(value)
        return self.mask_text(value) if isinstance(value, str) else value

    def mask_command(self, words: Sequence[Any]) -> list[Any]:
        """Mask a list in which a flag such as `--token` may name the word after it."""
        flags = [word if re.fullmatch(r"--?[\w-]+", str(word)) else "" for word in words]
        return [
            word if flag.startswith("--") else self.mask_settings(word, str(before))
            for before, flag, word in zip(["", *flags], map(str, flags), words, strict=False)
        ]


def _without(secret: str, text: str) -> str:
    """Mask a known secret. One that could be a word, such as `postgres`, may be in names too."""
    if secret not in text or (len(secret) >= _UNMISTAKABLE and not secret.isalpha()):
        return text.replace(secret, MASK)
    alone = rf"(?<![\w/.-]){re.escape(secret)}(?![\w/-]|\.\w)"
    text = _URL.sub(
        lambda url: url["host"] + (url["path"] + url["query"]).replace(secret, MASK), text
    )
    return re.sub(alone, MASK, text)


def _masked_url(url: re.Match[str]) -> str:
    if _WEBHOOK.search(url["host"] + url["path"]):
        return f"{url['host']}/{MASK}"
    return url["host"] + url["path"] + _SIGNATURE.sub(rf"\1\2{MASK}", url["query"])


def _named_secrets(settings: Mapping[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _named_secrets(value)
        elif is_secret_name(name):
            texts = (
                v for v in (value if isinstance(value, list) else [value]) if isinstance(v, str)
            )
            yield from (text for text in texts if len(text) >= _SHORTEST_KNOWN)
