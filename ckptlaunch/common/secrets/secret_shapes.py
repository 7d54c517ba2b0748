"""Find the secrets in a text, by their own shape or by what stands before them.

All that a rank prints passes through here. So each pattern is tried only on a text that holds its cue, and takes
time in proportion to the text.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from ckptlaunch.common.secrets.secret_names import (
    NAME_PARTS,
    Suspicion,
    cannot_be_secret,
    is_plain_words,
    is_secret,
    looks_random,
    suspicion,
)


class Found(NamedTuple):
    start: int
    end: int
    name: str  # of a variable that could hold it
    is_certain: bool = True  # otherwise it is a secret in a setting, but may be none in prose or in code


# Tokens as their issuers shape them: the ways in which they start, and the rest.
_ISSUED = {
    "HF_TOKEN": (("hf_", "api_org_"), r"(?:oauth_[\w.-]{20,}|[A-Za-z0-9]{20,})"),
    "GITHUB_TOKEN": (("ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_"), r"\w{20,}"),
    "GITLAB_TOKEN": (("glpat-",), r"[\w-]{20,}"),
    "API_KEY": (("sk-", "sk_live_", "gsk_", "nvapi-", "AIza", "ya29.", "pypi-AgE"), r"[\w-]{20,}"),
    "WANDB_API_KEY": (("wandb_v1_",), r"\w{20,}"),
    "SLACK_TOKEN": (("xoxb-", "xoxp-", "xoxa-", "xapp-"), r"\d[\w-]{10,}"),
    "AWS_ACCESS_KEY_ID": (("AKIA", "ASIA"), r"[A-Z0-9]{16,}"),
    "JWT_TOKEN": (("eyJ",), r"[\w-]{8,}(?:\.[\w-]*){0,2}"),
    "WEBHOOK_URL": (("hooks.slack.com/services/", "discord.com/api/webhooks/"), r"[\w/-]{20,}"),
}
_IN_A_WORD = re.compile(r"(?<!\\[nrt])(?<!%3D)(?<!%20)(?<![\[\d]m)(?<=[A-Za-z0-9])")
# A folder such as hf_LlamaInstructFinetuned, or sk-learn-baseline-with-tfidf.
_A_NAME = re.compile(r"(?=.{,29}$)([A-Z][a-z]{2,}+\d*+){3,}|[a-z\d]{1,12}([-_][A-Za-z\d]{1,9}){2,}")

_LINE_BREAKS = r"(?:\s|\\+[rn])*+"
PRIVATE_KEY = re.compile(
    rf"-----BEGIN [A-Z ]{{,20}}PRIVATE KEY[A-Z ]{{,6}}-----"
    rf"(?:{_LINE_BREAKS}(?:[A-Za-z0-9+/=]{{16,}}+|(?:Proc-Type|DEK-Info): [\w,-]++))*+"
    rf"(?P<end>{_LINE_BREAKS}[A-Za-z0-9+/=]*+{_LINE_BREAKS}-----END [A-Z ]{{,40}}-----)?"
)

_QUOTED = r"""(?:'[^'\n]{,4096}+'|"(?:[^"\\\n]|\\.){,4096}+")"""
# A comma or the like ends a bare value only where something else starts.
_BARE = r"""(?:[^\s'"\\,;&|]|\\(?![nrt'"\s])|[,;&|](?![\s'"&|]|$|[\w.-]{1,80}+[=:]))++"""
_VALUE = re.compile(rf"""\\+"(?P<escaped>[^"\\\n]*+)\\|(?P<quoted>{_QUOTED}++)|['"]?(?P<bare>{_BARE})""")
_WORD = re.compile(rf"[ \t]+(?:{_QUOTED}|[^\s;&|<>#])+")
_NAME_SO_FAR = re.compile(r"[\w.-]*")
_LONGEST_NAME = 80
_LONGEST_OPENING = 200
_AFTER_A_NAME = (
    r"[\w.-]{,40}+"
    r"""(?:(?P<assigns>\\*+["']?\]?[ \t]{,8}[=:](?![=:/]{2}|[=:?])[ \t]{,8})|(?P<follows>[ \t]{1,8}|["'], ?))"""
)
_SCHEME = re.compile(r"(?i)(?:bearer|basic|token|digest) +")

# The value is the group `secret`.
_IN_CONTEXT = (
    (
        "://",
        "URL_CREDENTIALS",
        r"""://(?P<secret>[^\s/:"\\]*:(?!\d+/)[^\s@"\\]{,200}[^\s/"\\]{,200})@(?!sha256:)\w""",
    ),
    (
        "://",
        "URL_CREDENTIALS",
        r"""://(?<!ssh://)(?<!hf://)(?<!abfs://)(?<!abfss://)(?<!wasbs://)(?!git@)(?P<secret>[^\s/:@"\\]{,4096}+)@(?!sha256:)\w""",
    ),
    ("@", "PROXY_CREDENTIALS", r"""proxy=["']?(?P<secret>[^\s/:@]{1,200}+:[^\s/@]{1,200}+)@"""),
    ("sig", "URL_SIGNATURE_SECRET", r"[?&](?:[\w-]{,20}signature|sig)=(?P<secret>[\w%+/=.~-]+)"),
    ("bearer ", "BEARER_TOKEN", r"bearer +(?P<secret>(?=[a-z]{,20}[\d._-]\w|\w{16})[\w.~+/=-]{8,})"),
    (
        "curl ",
        "URL_CREDENTIALS",
        r"""curl [^\n;|]{,200}?(?<= )(?:-u|--user)[ =]?["']?[^\s:]{,200}+:(?P<secret>[^\s"']+)""",
    ),
    ("sshpass", "SSH_PASSWORD", r"""sshpass +-p *["']?(?P<secret>[^\s"']+)"""),
    ("mysql", "MYSQL_PASSWORD", r"""mysql[^\n;|]{,200}? -p["']?(?P<secret>[^\s"']+)"""),
    ("login(", "LOGIN_TOKEN", r"""login\((?:\w+=)?\\?["'](?P<secret>[^\s"'\\]+)"""),
    (" password ", "LOGIN_PASSWORD", r"""login \S{1,200}+ password (?P<secret>[^\s"'\\]+)"""),  # as in .netrc
    (
        "echo ",
        "LOGIN_TOKEN",
        r"""echo +(?:-n +)?["']?(?P<secret>[^\s"'|>]{1,4096}+)["']? *"""
        r"(?:\|[^\n;|]{,200}?\blogin\b|>>? *\S{,200}?(?:token|key|secret|password)\b)",
    ),
)
_LOGIN = re.compile(r"""login(?<= login)(?=[ \t])""")
_MOST_LOGIN_ARGUMENTS = 12
_ADDRESS = re.compile(r"\w+://.*|[\w.@-]+\.[a-z]+([:/].*)?")
_TAKES_A_KEY = ("wandb", "swanlab", "comet", "huggingface-cli", "auth", "vault")  # before `login`
_MAY_PRECEDE_A_KEY = ("", "--relogin", "--verify", "--cloud", "-k")
_NOT_A_KEY_AFTER = ("-u", "--user", "--username", "--host", "--entity", "--region", "--tenant", "--profile")


def folded(text: str) -> str:
    """The text in lower case, with each letter in its old place."""
    return text.replace("İ", "I").lower()  # the only letter that would become two


@lru_cache(maxsize=4)  # a rank's output is looked at for the terminal, and then for the log
def find_secrets(text: str) -> tuple[Found, ...]:
    """Where the secrets are. Two may overlap."""
    lower = folded(text)
    return (*_named(text, lower), *_issued(text), *_in_context(text, lower), *_after_login(text, lower))


def _issued(text: str) -> Iterator[Found]:
    for name, (starts, rest) in _ISSUED.items():
        for start in starts:
            if start in text:
                for token in re.finditer(f"{re.escape(start)}({rest})", text, re.ASCII):
                    if _is_a_token(token):
                        yield Found(*token.span(), name)
    if "PRIVATE KEY" in text:
        yield from (Found(*key.span(), "PRIVATE_KEY") for key in PRIVATE_KEY.finditer(text))


def _is_a_token(token: re.Match[str]) -> bool:
    if token[0].startswith("eyJ") and token[0].count(".") < 2:  # any JSON starts so in base64
        return False
    return not (_IN_A_WORD.match(token.string, token.start()) or _A_NAME.fullmatch(token[1]))


def _in_context(text: str, lower: str) -> Iterator[Found]:
    for cue, name, pattern in _IN_CONTEXT:
        if cue in lower:
            for match in re.finditer(pattern, lower):
                start, end = match.span("secret")
                credentials = re.sub(r"\$\{[^}]*\}", "$NAME", text[start:end])  # ${NAME:?} has a colon too
                password = credentials.rpartition(":")[2].strip("'")
                if not cannot_be_secret(password) or _is_user_alone(text[start:end]):
                    yield Found(start, end, name)


def _is_user_alone(credentials: str) -> bool:
    """Whether a URL has its token in place of the user, and an empty password."""
    return credentials.endswith(":") and not cannot_be_secret(credentials[:-1])


def _named(text: str, lower: str) -> Iterator[Found]:
    """The values in NAME=value, "name": "value", --name value and the like."""
    for part in NAME_PARTS:
        if part not in lower:
            continue
        covered = 0
        for match in re.finditer(part + _AFTER_A_NAME, lower):
            name = _name_before(text, match.start(match.lastgroup or 0))
            if match.start() < covered or suspicion(name) is Suspicion.NONE:
                continue
            is_assigned = bool(match["assigns"])
            # A value is judged by its start, and only a secret is followed to its end.
            opening = text[match.end() - 1 : match.end() + _LONGEST_OPENING]
            if _value_of(name, opening, 1, is_assigned) and (
                found := _value_of(name, text, match.end(), is_assigned)
            ):
                covered = found.end
                yield found


def _name_before(text: str, end: int) -> str:
    backwards = text[max(end - _LONGEST_NAME, 0) : end][::-1]
    match = _NAME_SO_FAR.match(backwards)
    return match[0][::-1] if match else ""


def _value_of(name: str, text: str, position: int, is_assigned: bool) -> Found | None:
    is_a_flag = name.startswith("--")
    if not (is_assigned or is_a_flag or "_" in name):
        return None
    if text.startswith(("{", "[", "(", "--"), position):
        return None
    start, end = _value_at(text, position)
    if scheme := _SCHEME.match(text, start):
        start, end = _value_at(text, scheme.end())
    value = text[start:end]
    variable = re.sub(r"\W", "_", name.strip("-."), flags=re.ASCII).upper()
    is_no_value = value == variable or value.startswith(("{", "[", "(", "--", "\\"))
    if is_no_value or not is_secret(name, value):
        return None
    is_sure = suspicion(name) is Suspicion.SURE
    if not is_assigned:
        if is_a_flag:
            return Found(start, end, variable, looks_random(value) or (is_sure and not _may_be_prose(value)))
        return Found(start, end, variable) if is_sure and looks_random(value) else None
    is_a_setting = (name.isupper() or is_a_flag) and text[position - 1] == "="
    is_literal = start > position or not _may_be_prose(value)
    return Found(start, end, variable, looks_random(value) or is_a_setting or (is_sure and is_literal))


def _value_at(text: str, position: int) -> tuple[int, int]:
    """Where the value is that starts here, without its quotes."""
    value = _VALUE.match(text, position)
    if value is None:
        return position, position
    if value["quoted"]:
        return value.start() + 1, value.end() - 1
    if value["bare"] is None:
        return value.span("escaped")
    start = value.start("bare")
    opens_a_bracket = re.search(r"[(\[{]", value["bare"])
    return start, start + len(value["bare"] if opens_a_bracket else value["bare"].rstrip(")]}"))


def _may_be_prose(value: str) -> bool:
    """Whether a value could be the next word of a sentence, or an expression in a traceback."""
    return is_plain_words(value.rstrip(".:`")) or bool(re.match(r"[A-Za-z_.]+[(\[]|\d{1,5}(\.\d+)?$", value))


def _after_login(text: str, lower: str) -> Iterator[Found]:
    """The key in a command such as `wandb login --relogin KEY` or `docker login -p KEY`."""
    for login in _LOGIN.finditer(lower):
        takes_a_key = lower.endswith(_TAKES_A_KEY, 0, login.start() - 1)
        previous = ""
        for start, end in _arguments_of_login(text, login.end()):
            value = text[start:end]
            if previous not in _NOT_A_KEY_AFTER and _may_be_a_key(value):
                if previous == "-p" or looks_random(value):
                    yield Found(start, end, "LOGIN_TOKEN")
                elif takes_a_key and previous in _MAY_PRECEDE_A_KEY:
                    yield Found(start, end, "LOGIN_TOKEN", not _may_be_prose(value))
            previous = value


def _arguments_of_login(text: str, position: int) -> Iterator[tuple[int, int]]:
    for _ in range(_MOST_LOGIN_ARGUMENTS):
        word = _WORD.match(text, position)
        if word is None or word[0].strip().lower() == "login":
            return
        yield _value_at(text, word.end() - len(word[0].lstrip()))
        position = word.end()


def _may_be_a_key(argument: str) -> bool:
    is_an_address = _ADDRESS.fullmatch(argument[:_LONGEST_OPENING])
    return not (argument.startswith("-") or is_an_address or cannot_be_secret(argument))
