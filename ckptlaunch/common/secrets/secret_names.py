"""Tell a secret by the name that it is given under. In training code most tokens and keys are none."""

import re
from enum import Enum, auto
from functools import lru_cache


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


# Each name of a secret holds one of these.
NAME_PARTS = ("token", "key", "secret", "pass", "pw", "pat", "auth", "cred", "cookie", "webhook")

_ALWAYS_SECRET = re.compile(
    r"\w*(secrets?|passw(or)?ds?|passphrase|credentials?)\d*|creds|authorization|cookie"
)
_SOMETIMES_SECRET = _set("token key pat pass pw pwd auth")
# Before one of those, these make it a secret...
_SERVICES = _set(
    """access account admin anthropic api app auth aws azure basic bearer bot ci claude clearml client comet
    databricks db deploy discord docker encryption gemini gh git github gitlab google hf hub huggingface id
    kaggle license master mlflow mongo mysql neptune ngc ngrok npm oauth openai pg postgres private proxy pypi
    redis refresh registry sas service session signing slack smtp ssh storage swanlab telegram user vault wandb"""
)
# ...and these make it none.
_NOT_CREDENTIALS = _set(
    """additional answer assistant audio backward begin bos cache chosen class cls column completion config
    content data dataset end eod eom eos eot experiment field first forward group image img implicit index
    initializer input instance instruction label last mask max message messages metric middle min model next
    num output pad padding partition per placeholder prefix primary prompt pub public query question rejected
    response reward run sep single sort special split start stop suffix target task text think unk video vision"""
)
# A name that starts or ends so says something about a secret, such as where it is.
_SWITCHES = _set("no disable skip")
_ABOUT_A_SECRET = _set(
    """backend budget count dim dir enabled endpoint env file helper host id ids index indices len length limit
    method mode name names path provider size sock strategy type uri url user username var"""
)

_NOTHING = _set("0 1 true false yes no on off none null auto required")
_SPECIAL_TOKEN = r"<.*>|\[[A-Z_]+\]|\*+|\.{3}\W*"  # also what others put in a secret's place
_REFERENCE = r"""["']*(\$[A-Z_][A-Z0-9_]*["']*|\$\{\w.*|\$\(.*|`.*`)"""
_PATH = r"(~\w*|\.\.?|\$\w+)?/[\w.@/ -]*|[\w.@/-]+\.(jsonl?|ya?ml|txt|pem|key|crt|p12|env|ini|cfg|toml)"
_WORDS = r"[A-Z]?[a-z]{1,15}([ ,._-]+[A-Z]?[a-z]{1,15})*"
_CLASS_NAME = r"([A-Z][a-z]{2,15}+\d?){3,}"
_NUMBER = r"[-+]?\d{0,7}\.\d+(e[-+]?\d+)?|[-+]?\d{1,5}(e[-+]?\d+)?"
_UUID = r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}"
_SHORTEST_RANDOM_RUN = 10
_SHORTEST_POSSIBLE_SECRET = 6
_SHORTEST_WORDLIKE_SECRET = 8
_LONGEST_JUDGED = 500  # characters of a value


class Suspicion(Enum):
    NONE = auto()
    POSSIBLE = auto()  # FOO_KEY, --foo_token: the value decides
    LIKELY = auto()  # FOO_TOKEN
    SURE = auto()  # HF_TOKEN, --password


@lru_cache(maxsize=4096)
def suspicion(name: str) -> Suspicion:
    words = _words_of(name)
    if "webhook" in words or words[-3:] == ["access", "key", "id"]:
        return Suspicion.SURE
    if not words or words[-1] in _ABOUT_A_SECRET or words[0] in _SWITCHES:
        return Suspicion.NONE
    if any(_ALWAYS_SECRET.fullmatch(word) for word in words):
        return Suspicion.SURE
    pairs = zip(["", *words], words, strict=False)
    qualifiers = {before for before, word in pairs if word in _SOMETIMES_SECRET} - _NOT_CREDENTIALS
    if qualifiers & _SERVICES:
        return Suspicion.SURE
    if not qualifiers:
        return Suspicion.NONE
    names_a_credential = words[-1] in _SOMETIMES_SECRET - {"key"}
    if names_a_credential and (name.isupper() or words == ["token"]):
        return Suspicion.LIKELY
    return Suspicion.POSSIBLE


def _words_of(name: str) -> list[str]:
    """HF_TOKEN, --hf-token, hfToken and HFTOKEN2 all give hf and token."""
    words: list[str] = []
    for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name):
        joined = re.fullmatch(r"(.+)(token|key|pass|pwd)", word.lower())
        words += joined.groups() if joined and joined[1] in _SERVICES else [word.lower()]
    return words


def is_secret(name: str, value: str) -> bool:
    """Whether a variable, flag or setting of this name and value is a secret."""
    level = suspicion(name)
    value = value[:_LONGEST_JUDGED].strip()
    if level is Suspicion.NONE or cannot_be_secret(value):
        return False
    if level is Suspicion.SURE:
        return True
    if re.fullmatch(_NUMBER, value):
        return False
    if level is Suspicion.LIKELY:
        return True
    if is_plain_words(value):  # mostly a column's name in a flag, and a credential in a variable
        return name.isupper() and len(value) >= _SHORTEST_WORDLIKE_SECRET
    return len(value) >= _SHORTEST_POSSIBLE_SECRET and " " not in value


def cannot_be_secret(value: str) -> bool:
    """Whether a value is a switch, a special token, a path, or the name of a variable that holds the real one."""
    value = value[:_LONGEST_JUDGED]
    if not value or value.lower() in _NOTHING or re.fullmatch(f"{_SPECIAL_TOKEN}|{_REFERENCE}", value):
        return True
    return bool(re.fullmatch(_PATH, value) and not _is_base64(value))


def _is_base64(value: str) -> bool:
    """Such a key may start with a slash, as a path does. Two in five of its letters are capitals."""
    capitals = sum(map(str.isupper, value))
    return (
        bool(re.fullmatch(r"[A-Za-z0-9/+]{32,}=*", value)) and len(value) / 5 < capitals < len(value) * 4 / 5
    )


def is_plain_words(value: str) -> bool:
    return bool(re.fullmatch(_WORDS, value[:_LONGEST_JUDGED]))


def looks_random(value: str) -> bool:
    """Whether a text is unlike any word, number or version, so that it turns up nowhere by chance."""
    value = value[:_LONGEST_JUDGED]
    for run in re.findall(rf"[A-Za-z0-9]{{{_SHORTEST_RANDOM_RUN},}}", value):
        mixes_letters_and_digits = not (run.isalpha() or run.isdigit())
        is_unlike_a_word = mixes_letters_and_digits or len(run) >= 2 * _SHORTEST_RANDOM_RUN
        if is_unlike_a_word and not re.fullmatch(_CLASS_NAME, run):
            return True
    return bool(re.search(_UUID, value)) or _is_base64(value)
