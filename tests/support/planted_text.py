"""Secrets and awkward text, drawn from a seed, and every place in which a user can put text."""

import json
import string
from random import Random
from typing import NamedTuple

import click

from ckptlaunch.cli import main
from ckptlaunch.common.errors import InputError
from ckptlaunch.job.schema import KEYS, parse_value

_LETTERS_AND_DIGITS = string.ascii_letters + string.digits
_HEXADECIMAL = "0123456789abcdef"
_ISSUERS = ("hf_", "ghp_", "github_pat_", "glpat-", "sk-", "sk-ant-api03-", "wandb_v1_")
# Ways in which a text says that what stands at {} is a secret.
PHRASES = (
    "https://{}@example.com/repo.git",
    "git+https://oauth2:{}@example.com/repo.git",
    "postgresql://admin:{}@db:5432/runs",
    "https://example.com/data?x=1&token={}",
    "https://example.com/blob?sv=2024&sig={}",
    "wandb login {}",
    "wandb login --relogin '{}'",
    "hf auth login --token {}",
    "docker login -u me -p {} registry.example.com",
    "export WANDB_KEY={}",
    'export GH_PAT="{}" OTHER=1',
    "ALL,DB_PASS={},OTHER=1",
    "HF_TOKEN_WRITE={}",
    "Authorization: Bearer {}",
    '{{"api_key": "{}"}}',
    "trainer.logger.password={}",
    "--wandb_key {}",
)
SECRET_NAMES = (
    "HF_TOKEN",
    "HF_TOKEN_WRITE",
    "WANDB_KEY",
    "GH_PAT",
    "DB_PASS",
    "MY_SERVICE_TOKEN",
    "AWS_SECRET_ACCESS_KEY",
    "api_key",
    "hub_token",
    "clientSecret",
    "password",
)
_AWKWARD_WORDS = r"""' " \ $ # : , = ; & | * ? ~ ! % { } [ ] ( ) < > - @ $HOME ${HOME} $(touch${IFS}hacked) `id` %s
    {{7*7}} [bold] \n '' null no 1.10 007 1e3 a,b=c <hidden> <|im_end|> </s> token key login password
    EOS_TOKEN=</s> max_tokens=512 https://example.com/a@b git@example.com:me/repo /home/me/.keys/token.json
    é 日本 😀"""
_AWKWARD_PIECES = (*_AWKWARD_WORDS.split(), " ", "  ", "\t", "\n", "\xa0", "\x1b[1m")


class Planted(NamedTuple):
    text: str
    secret: str


def random_key(random: Random) -> str:
    alphabet = random.choice((_LETTERS_AND_DIGITS, _HEXADECIMAL))
    return "7e" + "".join(random.choices(alphabet, k=random.randint(22, 40)))


def secret_phrase(random: Random) -> Planted:
    """Text that shows by its shape that it holds a secret."""
    key = random_key(random)
    if random.random() < 0.25:
        return Planted(random.choice(_ISSUERS) + key, key)
    return Planted(random.choice(PHRASES).format(key), key)


def named_secret(random: Random) -> tuple[str, Planted]:
    """A value that only its name gives away. Half of them are passwords, with signs in them."""
    key = random_key(random)
    signs = random.choice(("#", "'", '"', " ", "$", "\\", "&", ";", "é", "@", "%"))
    text = key if random.random() < 0.5 else f"pw{signs}{key}"
    return random.choice(SECRET_NAMES), Planted(text, key)


def awkward_text(random: Random, one_line: bool = False) -> str:
    """Text that is no secret, and that a shell, YAML, a template or the filter might take for something."""
    pieces = [piece for piece in _AWKWARD_PIECES if piece.isprintable() or not one_line]
    text = " ".join(random.choices(pieces, k=random.randint(1, 5)))
    return f"x {text} y" if one_line else text


def holders(text: str, name: str = "NOTE") -> list[object]:
    """A text in each of the forms that the value of a job key takes."""
    return [
        text,
        [text],
        {name: text},
        {"section": {name: [text]}},
        {"setup": [text]},
        {"options": {"comment": text}},
    ]


def free_text_values(key: str, text: str, name: str = "NOTE") -> list[object]:
    """Those values of a key that hold a text and that its parser takes. A new key needs no entry anywhere."""
    return [
        value
        for probe, value in zip(holders("probe", name), holders(text, name), strict=True)
        if _keeps_the_probe(key, probe)
    ]


def _keeps_the_probe(key, value):
    try:
        return "probe" in json.dumps(parse_value(key, value))
    except InputError:
        return False


FREE_TEXT_KEYS = [key for key in KEYS if free_text_values(key, "")]


def flags_with_values(command_name: str) -> list[str]:
    command = main.get_command(click.Context(main), command_name)
    return [
        option.opts[0] for option in command.params if isinstance(option, click.Option) and not option.is_flag
    ]


def leaks(secret: str, output: str, folder) -> list[str]:
    """Where a secret has come out: whole or in part, in any letter case, even broken over lines."""
    texts = {str(path): path.read_text(errors="replace") for path in folder.rglob("*") if path.is_file()}
    parts = (secret[:12].lower(), secret[-12:].lower())
    return [
        f"{place}: {text[-1500:]}"
        for place, text in (texts | {"the terminal": output}).items()
        if any(part in "".join(text.lower().split()) for part in parts)
    ]
