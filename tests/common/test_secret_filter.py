"""What the filter takes for a secret, and what it leaves alone."""

import json
import re
import subprocess
from itertools import pairwise
from random import Random

import pytest

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.secrets import hide, hide_within, holds_secret, learn_from_variables
from ckptlaunch.common.secrets.hiding_streams import Hider
from ckptlaunch.common.secrets.secret_filter import forget_secrets
from ckptlaunch.common.secrets.shell_references import shell_lines, shell_words
from ckptlaunch.common.writing import write_atomically, write_report
from tests.support.planted_text import PHRASES, SECRET_NAMES, awkward_text, secret_phrase

KEY = "9f86d081884c7d659a2feaa0c55ad015"
AWS_KEY = "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY"
PRIVATE_KEY = f"-----BEGIN RSA PRIVATE KEY-----\n{KEY * 2}\n{KEY[::-1]}==\n-----END RSA PRIVATE KEY-----"


@pytest.fixture(autouse=True)
def _nothing_known(monkeypatch):
    forget_secrets()
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    hide("")  # the filter reads the environment now, before pytest puts the test's parameters back into it
    yield
    forget_secrets()


@pytest.mark.parametrize("phrase", PHRASES)
def test_a_secret_is_known_by_what_stands_around_it(phrase):
    without_the_urls_user = re.sub(r"(?<=//)\w+:", "", phrase)
    assert hide(phrase.format(KEY)) == without_the_urls_user.format("<hidden>")


@pytest.mark.parametrize(
    "secret", [f"hf_{KEY}", f"ghp_{KEY}", "AKIA0A1B2C3D4E5F6G7H", f"eyJ{KEY}.eyJ{KEY}.{KEY}", PRIVATE_KEY]
)
def test_a_token_is_known_by_its_own_shape(secret):
    assert hide(f"401 for {secret} at once") == "401 for <hidden> at once"


@pytest.mark.parametrize("name", SECRET_NAMES)
@pytest.mark.parametrize("value", ["x", "hunter2", "correct horse", "/" + AWS_KEY])
def test_any_value_under_a_secrets_name_is_one(name, value):
    assert holds_secret(name, value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("EOS_TOKEN", "</s>"),
        ("EOS_TOKEN", "ENDOFTEXT2024"),
        ("--pad_token", "[PAD]"),
        ("MY_TOKEN", "<|im_end|>"),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"),
        ("USE_AUTH_TOKEN", "true"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/home/me/gcp.json"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "service-account.json"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/Users/Alice/Library/keys/serviceaccount"),
        ("REPO", "https://me:${GH_PAT:?}@example.com"),
        ("SUBSET_KEY", "math"),
        ("AWS_SHARED_CREDENTIALS_FILE", "creds"),
        ("HF_TOKEN_PATH", "/run/secrets/hf"),
        ("SSH_KEY", "~/.ssh/id_ed25519"),
        ("SSH_AUTH_SOCK", "/tmp/ssh-Xa81kQ0zLm2/agent.1"),
        ("TOKENIZERS_PARALLELISM", "false"),
        ("MAX_TOKENS", "4096"),
        ("--dataset_text_key", "content"),
        ("--model_revision", KEY),
        ("PYTHONPATH", "/opt/pass:/opt/keys"),
        ("HF_ENDPOINT", "https://mirror.example.com:8443/a@b"),
        ("REPO", "ssh://git@example.com/me/repo.git"),
        ("IMAGE", f"docker://ubuntu@sha256:{KEY}"),
    ],
)
def test_settings_that_only_resemble_secrets_are_left_alone(name, value):
    assert not holds_secret(name, value)
    assert hide(f"{name}={value}") == f"{name}={value}"


@pytest.mark.parametrize(
    "line",
    [
        "{'loss': 1.2, 'num_tokens': 123456.0, 'mean_token_accuracy': 0.61}",
        "KeyError: 'input_ids'",
        "    return hf_hub_download(repo, token=token, key=self.api_key)",
        "Run `hf auth login` or wandb login first, and pass a token.",
        "Invalid credentials in Authorization header",
        '"AutoModelForTokenClassification": "modeling_falcon.FalconForTokenClassification"',
        'export HF_TOKEN=$(cat ~/.token) WANDB_API_KEY="$KEY"',
        "wandb login $WANDB_API_KEY",
        "gh auth login --git-protocol https; gcloud auth login me@example.com",
    ],
)
def test_ordinary_output_is_left_alone(line):
    assert hide(line) == line


def test_a_secret_once_met_is_hidden_in_any_spelling():
    learn_from_variables({"DB_PASS": 'p@ss"wörd'})
    spellings = ['p@ss"wörd', json.dumps('p@ss"wörd')[1:-1], "p%40ss%22w%C3%B6rd"]
    assert hide(" and ".join(spellings)) == "<hidden> and <hidden> and <hidden>"


@pytest.mark.parametrize("seed", range(20))
def test_a_stream_is_filtered_the_same_wherever_it_is_cut(seed):
    random = Random(seed)
    lines = [line for _ in range(10) for line in (secret_phrase(random).text, awkward_text(random))]
    text = "\n".join([*lines, PRIVATE_KEY, "the end"])
    cuts = [0, *sorted(random.sample(range(len(text)), 100)), len(text)]
    hider = Hider()
    shown = "".join(hider.take(text[start:end]) for start, end in pairwise(cuts)) + hider.finish()
    assert shown == hide(text)


def test_an_unfinished_line_is_shown_without_giving_its_secret_away():
    learn_from_variables({"WANDB_KEY": KEY})
    hider = Hider()
    pieces = ("50% ", KEY[:9], f"{KEY[9:]} password=", "hunter2", "\n")
    assert [hider.take(piece) + hider.pause() for piece in pieces] == [
        "50% ",
        "",
        "<hidden> password=",
        "<hidden>",
        "\n",
    ]


def test_an_endless_line_is_passed_on_in_parts():
    hider = Hider()
    piece = f"{'.' * 997} hf_{KEY} "
    shown = "".join(hider.take(piece) for _ in range(300))
    rest = hider.finish()
    assert shown + rest == hide(piece) * 300
    assert len(rest) < 100_000


def test_a_printed_command_never_takes_a_variable_that_holds_something_else(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "another-one")
    words = shell_words(["--hf_token", KEY, "wandb", "login", KEY[::-1]], {})
    assert words == ["--hf_token", '"${HF_TOKEN_2:?}"', "wandb", "login", '"${LOGIN_TOKEN:?}"']


@pytest.mark.parametrize("quote", ["'", '"'])
def test_a_rewritten_line_does_the_same_and_needs_no_more_rewriting(quote):
    phrases = [phrase.format(KEY) for phrase in PHRASES if quote not in phrase and '"' not in phrase]
    phrases.append(f"aws configure set aws_secret_access_key {AWS_KEY}")
    lines = shell_lines(f"printf '%s\\n' {quote}{phrase}{quote}" for phrase in phrases)
    script = "\n".join(lines)
    assert KEY not in script
    assert AWS_KEY not in script
    assert shell_lines(lines) == lines
    assert hide_within(lines) == lines
    variables = {}
    for phrase, line in zip(phrases, lines, strict=True):
        before, name, after = re.fullmatch(r"printf \S+ (.*)\$\{(\w+):\?\}(.*)", line).groups()
        variables[name] = phrase.removeprefix(before.strip("'\"")).removesuffix(after.strip("'\""))
    assert subprocess.check_output(["bash", "-c", script], env=variables, text=True).splitlines() == phrases


def test_a_file_that_is_loaded_is_refused_and_a_report_is_filtered(tmp_path):
    with pytest.raises(InputError, match="would hold a secret"):
        write_atomically(tmp_path / "launch.sh", f"export A=hf_{KEY}\n")
    write_report(tmp_path / "record.json", {"error": f"401 for https://me:{KEY}@host", "steps": 3})
    assert [path.name for path in tmp_path.iterdir()] == ["record.json"]
    assert json.loads((tmp_path / "record.json").read_text()) == {
        "error": "401 for https://<hidden>@host",
        "steps": 3,
    }
