"""Mask whatever looks like a credential, by its name or by its format."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mlx_report.utils.formatting import split_words

MASK = "***"
DESKTOP = "desktop"  # the only notification target that is not a secret
_MIN_SECRET_LENGTH = 8  # Searching for shorter values would mask ordinary words.
_UNAMBIGUOUS_LENGTH = 16  # From this length on, a value is masked even inside a longer word.

_SECRET_WORDS = set(
    """
    apikey authorization cookie credential credentials passphrase passwd password pwd secret secrets
    webhook webhooks
    """.split()
)
_SECRET_ENDINGS = ("apikey", "accesskey", "accesstoken", "authtoken", "hftoken")
# After one of these words, `key` or `token` means a credential.
_CREDENTIAL_PREFIXES = set(
    """
    access account anthropic api auth aws client encryption hf gemini github google hub service
    license openai private signing ssh swanlab wandb
    """.split()
)
# After one of these words, `token` means a vocabulary item, as in `eos_token`.
_VOCABULARY_PREFIXES = set(
    """
    audio bos cls end eod eos eot first image last mask next max min n new num pad per sep special
    start stop think unk video vision
    """.split()
)
# After one of these words, or on its own, `pass` is not a password.
_HARMLESS_PASS_PREFIXES = {
    None,
    *"backward first forward high low multi one per second single two".split(),
}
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
# The signature in a URL's query: a value under one of these names, or any long value.
_SIGNATURE = re.compile(r"(?i)([?&#](?:sig|code|hmac|hash|policy)=)[^&]+|(=)[^&]{24,}")
# `name=value` or `"name": "value"`, in a URL, a flag or a piece of JSON.
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])([\w-]{1,64})(=["']?|["']\s*:\s*["'])(?=((?<=["'])[^"']+|[^\s&"',;]+))"""
)


def is_secret_name(name: str) -> bool:
    """Return whether the name of a setting, flag or variable suggests that it holds a secret."""
    words = split_words(name)
    if not words:
        return False
    previous_words = [None, *words[:-1]]
    for previous, word in zip(previous_words, words, strict=True):
        if word in _SECRET_WORDS or word.endswith(_SECRET_ENDINGS):
            return True
        if word in ("key", "keys", "token") and previous in _CREDENTIAL_PREFIXES:
            return True
    return _is_secret_ending(previous_words[-1], words[-1])


def _is_secret_ending(previous: str | None, last: str) -> bool:
    """Return whether a name's last word, after the word before it (if any), indicates a secret."""
    return (
        last in ("auth", "pat", "signature", "headers", "dsn", "notify")
        or (last == "login" and previous in _CREDENTIAL_PREFIXES)
        or (last == "token" and previous not in _VOCABULARY_PREFIXES)
        or (last == "key" and previous is None)
        or (last == "pass" and previous not in _HARMLESS_PASS_PREFIXES)
    )


class Masker:
    """Replaces secrets with `***` in text, settings and command lines.

    A value that has a secret name in the config or the environment is also masked wherever else it
    appears.
    """

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        self._known_secrets: list[str] = []
        self.learn({name: value for name, value in os.environ.items() if name != "PWD"})
        self.learn(config or {})

    def learn(self, config: Mapping[str, Any]) -> None:
        """Remember the values that have secret names in a config, in order to mask them later."""
        secrets = {*self._known_secrets, *_find_named_secrets(config)}
        self._known_secrets = sorted(secrets, key=len, reverse=True)

    def mask_text(self, text: str) -> str:
        """Mask known secrets, credentials in common formats, and secrets in URLs or assignments."""
        if os.path.exists(text):  # noqa: PTH110 - `Path` raises for a long name.
            return text  # A local model or data set could not be loaded under a masked name.
        for secret in self._known_secrets:
            text = _mask_known_secret(secret, text)
        text = _CREDENTIAL.sub(MASK, text)
        text = _URL.sub(_mask_url, text)
        for match in reversed(list(_ASSIGNMENT.finditer(text))):
            name, _, value = match.groups()
            if is_secret_name(name) and value != DESKTOP:
                text = text[: match.start(3)] + MASK + text[match.end(3) :]
        return text

    def mask_settings(self, value: Any, name: str = "") -> Any:
        """Return a copy of a JSON value with the secrets masked at any depth.

        Args:
            value: A config, or the value of one setting.
            name: The name of that setting. A secret name masks the whole value.
        """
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
        if isinstance(value, str):
            return self.mask_text(value)
        return value

    def mask_command(self, words: Sequence[Any]) -> list[Any]:
        """Mask a command line, in which a flag such as `--token` names the word after it."""
        masked = []
        previous_flag = ""
        for word in words:
            flag = str(word) if re.fullmatch(r"--?[\w-]+", str(word)) else ""
            if flag.startswith("--"):
                masked.append(word)
            else:
                masked.append(self.mask_settings(word, previous_flag))
            previous_flag = flag
        return masked


def _mask_known_secret(secret: str, text: str) -> str:
    """Mask the occurrences of one secret.

    A secret that could be an ordinary word, such as `postgres`, may be part of a harmless name.
    It is masked only where it stands alone, or is in the path or the query of a URL.
    """
    if secret not in text:
        return text
    if len(secret) >= _UNAMBIGUOUS_LENGTH and not secret.isalpha():
        return text.replace(secret, MASK)

    def mask_after_host(url: re.Match[str]) -> str:
        return url["host"] + (url["path"] + url["query"]).replace(secret, MASK)

    text = _URL.sub(mask_after_host, text)
    standalone = rf"(?<![\w/.-]){re.escape(secret)}(?![\w/-]|\.\w)"
    return re.sub(standalone, MASK, text)


def _mask_url(url: re.Match[str]) -> str:
    """Mask the whole path of a webhook, or the signature in the query of any other URL."""
    if _WEBHOOK.search(url["host"] + url["path"]):
        return f"{url['host']}/{MASK}"
    return url["host"] + url["path"] + _SIGNATURE.sub(rf"\1\2{MASK}", url["query"])


def _find_named_secrets(settings: Mapping[str, Any]) -> Iterator[str]:
    """Yield the strings that have a secret name and are long enough to search for."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _find_named_secrets(value)
        elif is_secret_name(name):
            items = value if isinstance(value, list) else [value]
            for item in items:
                if isinstance(item, str) and len(item) >= _MIN_SECRET_LENGTH:
                    yield item
