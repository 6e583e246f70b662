"""Recognize secrets by their names, and hide them in configs and command lines."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

MASK = "**********"
"""Stands for a secret. pydantic prints its own secrets the same way."""

_ALWAYS = (
    *("password", "passwd", "passphrase", "secret", "credential", "authorization", "webhook"),
    *("apikey", "accesskey", "secretkey", "apitoken", "authtoken", "accesstoken", "hftoken"),
)
_KEY_OWNERS = {
    *("api", "access", "secret", "private", "auth", "license", "account", "subscription", "encryption", "signing"),
    *("wandb", "comet", "neptune", "openai", "anthropic", "aws", "azure", "hf", "kaggle"),
}
# In this field most tokens are pieces of text, and masking one would hide a change that alters the training.
_TOKEN_OWNERS = {
    *_KEY_OWNERS,
    *("oauth", "bearer", "refresh", "session", "security", "sas", "jwt", "bot", "app", "service", "login", "my"),
    *("hub", "huggingface", "face", "github", "gh", "git", "gitlab", "slack", "telegram", "discord", "mlflow"),
    *("tracking", "databricks", "vault", "client", "read", "write", "upload", "webhook", "replicate", "ngrok"),
}
_VOCABULARY = re.compile(r"<.*>|\[.*\]|.{0,3}", re.DOTALL)
_RANDOM = re.compile(r"(?=.*[0-9A-Z])[\w.:+/=~-]{20,}")
_NO_SECRET = ("true", "false", "none", "null")
_URL_USER = re.compile(r"(?<=://)([^\s/:?#]*:)?([^\s/?#]+)(?=@)")
_QUERY = re.compile(r"(?<=[?&;])([\w.-]{1,80})=([^\s&;#]+)")
_PAIR = re.compile(r"""(?<![\w.-])([\w.-]{1,200})(["']?[ \t]*[:=][ \t]*)(?=("[^"]*"|'[^']*'|[^\s,&{}\[\]]+))""")


def is_secret(key: str) -> bool:
    """Tell by its last words whether a name, dotted or not, is that of a secret.

    >>> [is_secret(key) for key in ("hub.token", "WANDB_API_KEY", "dbPassword", "pad_token", "password_file")]
    [True, True, True, False, False]
    """
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", key.rpartition(".")[2]).lower()
    words = re.findall(r"[^\W\d_]+", name)
    if not words or words[0] in ("n", "num", "max", "min"):
        return False
    *_, owner, last = "", *words
    if last == "token":
        return not owner or owner in _TOKEN_OWNERS
    if last == "key":
        return (owner or key.lower().removesuffix(".key").rpartition(".")[2]) in _KEY_OWNERS
    if last in ("keys", "tokens"):
        return owner in ("api", "access", "auth", "secret")
    return last.removesuffix("s").endswith(_ALWAYS) or (owner, last) == ("webhook", "url")


def mask(value: Any, key: str = "", inside: bool = False) -> Any:
    """Copy plain JSON with its secrets replaced by `MASK`. None, booleans and empty text hide nothing, and stay.

    >>> mask({"token": "abc123", "db": "postgresql://ada:abc123@host/runs", "max_tokens": 8})
    {'token': '**********', 'db': 'postgresql://ada:**********@host/runs', 'max_tokens': 8}
    """
    inside = inside or _holds_secret(key, value)
    if isinstance(value, Mapping):
        return {name: mask(item, f"{key}.{name}", inside) for name, item in value.items()}
    if isinstance(value, list):
        return [mask(item, key, inside) for item in value]
    if inside and not (value is None or isinstance(value, bool) or value == ""):
        return MASK
    return mask_urls(value) if isinstance(value, str) else value


def mask_urls(text: str) -> str:
    """Hide the passwords and tokens in any URL within the text."""
    if "://" not in text:
        return text

    def user(match: re.Match[str]) -> str:
        # With no password, the part before the @ is a token for HTTP, but a user or a container elsewhere.
        hidden = match[1] or text.endswith(("http://", "https://"), 0, match.start())
        return (match[1] or "") + MASK if hidden else match[0]

    def parameter(match: re.Match[str]) -> str:
        hidden = is_secret(match[1]) or match[1].lower().endswith(("sig", "signature")) or match[1] == "key"
        return f"{match[1]}={MASK}" if hidden else match[0]

    return _QUERY.sub(parameter, _URL_USER.sub(user, text))


def mask_command(command: Sequence[str]) -> list[str]:
    """Hide secrets in a command line: after flags, in Hydra's `name=value`, in inline mappings and in URLs.

    >>> mask_command(["train.py", "--api-key", "abc123", "hub.token=abc123", "--lr", "0.1"])
    ['train.py', '--api-key', '**********', 'hub.token=**********', '--lr', '0.1']
    """
    masked, flag = [], ""
    for argument in command:
        name, equals, value = argument.partition("=")
        if flag and not argument.startswith("--"):
            masked.append(_mask_argument(flag, argument))
            flag = flag if flag.endswith(("keys", "tokens", "passwords", "secrets")) else ""  # These take several.
            continue
        if equals and re.fullmatch(r"[\w.+~-]+", name) and _holds_secret(name, value):
            masked.append(f"{name}={_mask_argument(name, value)}")
        else:
            masked.append("".join(_mask_pairs(mask_urls(argument))))
        flag = argument.lstrip("-") if argument.startswith("-") and not equals and _may_be_secret(argument) else ""
    return masked


def shows_secret(text: str) -> bool:
    """Tell whether the text of a config file seems to hold a secret."""
    return mask_urls(text) != text or "".join(_mask_pairs(text)) != text


def _mask_argument(name: str, value: str) -> str:
    return value if value.lower() in _NO_SECRET else str(mask(value, name))


def _is_secret_pair(name: str, value: str) -> bool:
    # A lone $ is the start of an interpolation, such as ${oc.env:TOKEN}.
    return value.lower() not in (*_NO_SECRET, "", "$", "~", "???") and _holds_secret(name, value)


def _mask_pairs(text: str) -> Iterator[str]:
    done = 0
    for match in _PAIR.finditer(text):
        if match.start() >= done and _is_secret_pair(match[1], match[3].strip("\"'")):
            yield text[done : match.end()] + MASK
            done = match.end(3)
    yield text[done:]


def _may_be_secret(key: str) -> bool:
    return is_secret(key) or key.lower().endswith("token")


def _holds_secret(key: str, value: Any) -> bool:
    if not key.lower().endswith("token"):
        return is_secret(key)
    # A token that is a number, a section or a word such as <pad> belongs to a vocabulary.
    if not isinstance(value, str) or _VOCABULARY.fullmatch(value):
        return False
    return is_secret(key) or value == MASK or bool(_RANDOM.fullmatch(value))
