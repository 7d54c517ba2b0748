"""The child's work, done in this process: files and formats as people save them, and samples of large sets."""

import gc
import gzip
import json
import warnings

import datasets
import pandas as pd
import pytest

from ckptlaunch.data.child import opening, row_sample, text_files
from ckptlaunch.data.child.read_lengths import read_lengths
from ckptlaunch.data.data_protocol import Coverage, DataError, Form, Question, Source

# `datasets` leaves a file open when its stream is not read to the end. The real child just exits.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


@pytest.fixture(scope="module", autouse=True)
def _close_abandoned_files():
    yield
    with warnings.catch_warnings(action="ignore"):
        gc.collect()


def words(count):
    return " ".join(["sea"] * count)


def user(count):
    return {"role": "user", "content": words(count)}


def assistant(count):
    return {"role": "assistant", "content": words(count)}


@pytest.fixture
def read(chat_model, here):
    def read(path, form=Form.SEQUENCE, model=chat_model, **source):
        files = [] if path.is_dir() else [str(path)]
        question = Question(Source(str(path), **source), files, form, str(model), "main", False)
        return read_lengths(question, lambda stage, done: None)

    return read


def listed(lengths):
    return [tuple(sample) for sample, count in lengths.counts for _ in range(count)]


SHAREGPT = [{"from": "human", "value": words(2)}, {"from": "gpt", "value": words(3)}]
IN_PARTS = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": words(2)}]}
PAIR = {"prompt": [user(2)], "chosen": [assistant(3)], "rejected": [assistant(1)]}
WHOLE_PAIR = {"chosen": [user(2), assistant(3)], "rejected": [user(2), assistant(1)]}


@pytest.mark.parametrize(
    ("row", "form", "expected"),
    [
        ({"text": words(4), "id": 7}, Form.SEQUENCE, [(6,)]),
        ({"text": words(4) + "<eos>"}, Form.SEQUENCE, [(6,)]),
        ({"input_ids": [5] * 9}, Form.SEQUENCE, [(9,)]),
        ({"prompt": words(2), "completion": " " + words(3)}, Form.SEQUENCE, [(7,)]),
        ({"prompt": words(2), "messages": [user(2), assistant(3)]}, Form.SEQUENCE, [(11,)]),
        ({"messages": [IN_PARTS, assistant(3)]}, Form.SEQUENCE, [(11,)]),
        ({"conversations": SHAREGPT, "system": words(1)}, Form.SEQUENCE, [(15,)]),
        ({"instruction": words(1), "input": words(1), "output": words(3)}, Form.SEQUENCE, [(11,)]),
        (
            {"instruction": words(2), "input": "", "output": words(3), "history": [["a", "b"]]},
            Form.SEQUENCE,
            [(19,)],
        ),
        ({"Question": words(2), "Answer": 42}, Form.SEQUENCE, [(9,)]),
        ({"sentence": words(4), "label": 1}, Form.INPUT, [(5,)]),
        (PAIR, Form.PAIR, [(11, 9)]),
        (WHOLE_PAIR, Form.PAIR, [(11, 9)]),
        (WHOLE_PAIR | {"prompt": words(2)}, Form.PAIR, [(11, 9)]),
        (
            {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": SHAREGPT[1]},
            Form.PAIR,
            [(11, 11)],
        ),
        (PAIR, Form.UNPAIRED, [(9,), (11,)]),
        (PAIR, Form.PROMPT, [(7,)]),
        ({"messages": [user(2), assistant(3)]}, Form.PROMPT, [(7,)]),
        ({"prompt": words(4), "answer": words(9)}, Form.PROMPT, [(5,)]),
    ],
)
def test_each_format_has_its_length(read, save, row, form, expected):
    lengths = read(save([row]), form)
    assert (listed(lengths), lengths.samples) == (expected, len(expected))


@pytest.mark.parametrize(
    "rows",
    [
        [{"text": words(count)} for count in (1, 5)],
        [{"prompt": words(2), "completion": words(count)} for count in (1, 5)],
        [{"messages": [user(2), assistant(count)]} for count in (1, 5)],
        [{"prompt": [user(2)], "completion": [assistant(count)]} for count in (1, 5)],
    ],
)
def test_the_lengths_are_those_that_trl_trains_on(read, save, chat_model, rows):
    from trl import SFTConfig, SFTTrainer

    arguments = SFTConfig(use_cpu=True, bf16=False, report_to="none", completion_only_loss=False)
    trainer = SFTTrainer(str(chat_model), arguments, train_dataset=datasets.Dataset.from_list(rows))
    assert listed(read(save(rows))) == [(len(ids),) for ids in trainer.train_dataset["input_ids"]]


ROWS = [{"messages": [user(1), assistant(count)]} for count in (1, 2, 3)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
WAYS_TO_SAVE = {
    "array.json": lambda path: path.write_text(json.dumps(ROWS, indent=2)),
    "wrapped.json": lambda path: path.write_text(json.dumps({"version": 1, "data": ROWS})),
    "wrapped and indented.json": lambda path: path.write_text(json.dumps({"data": ROWS}, indent=2)),
    "notepad [1].JSONL": lambda path: path.write_text(LINES + "\n", "utf-8-sig", newline="\r\n"),
    "powershell.jsonl": lambda path: path.write_text(LINES, "utf-16"),
    "packed.jsonl.gz": lambda path: path.write_bytes(gzip.compress(LINES.encode())),
    "pandas.csv": lambda path: pd.DataFrame(ROWS).to_csv(path),
    "excel.csv": lambda path: pd.DataFrame(ROWS).to_csv(path, sep=";", encoding="utf-8-sig"),
    "rows.parquet": lambda path: pd.DataFrame(ROWS).to_parquet(path),
    "saved": lambda path: datasets.DatasetDict(
        test=datasets.Dataset.from_list(ROWS[:1]), train=datasets.Dataset.from_list(ROWS)
    ).save_to_disk(path),
}


@pytest.mark.parametrize("name", WAYS_TO_SAVE)
def test_each_way_to_save_gives_the_same(read, here, name):
    WAYS_TO_SAVE[name](here / name)
    assert listed(read(here / name)) == [(8,), (9,), (10,)]


def test_a_spreadsheets_cells_are_text_and_its_empty_rows_are_left_out(read, here):
    (here / "rows.csv").write_bytes("Export\n\nid;Text\n1;NA\n;\n2;café, sea\n3;007\n".encode("cp1252"))
    lengths = read(here / "rows.csv")
    assert listed(lengths) == [(3,), (3,), (5,)]
    assert "read as windows-1252" in lengths.remarks[0]
    assert lengths.remarks[1:] == ["1 of 4 rows lack their text, and are left out."]


def test_a_folder_gives_its_training_split(read, save, here):
    save(ROWS, "set/train.jsonl")
    save(ROWS[:1], "set/test.jsonl")
    assert read(here / "set").samples == 3
    assert read(here / "set", split="test").samples == 1
    with pytest.raises(DataError, match="no split 'valid', only train, test"):
        read(here / "set", split="valid")


def test_messages_may_differ_in_their_keys(read, here):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "look"}}]}
    (here / "rows.json").write_text(json.dumps([{"messages": [user(2), call]}, ROWS[2]]))
    assert listed(read(here / "rows.json")) == [(8,), (10,)]


def test_a_line_may_have_keys_that_the_first_ones_lack(read, save, monkeypatch):
    monkeypatch.setattr(opening, "_MOST_LINES_IN_A_TABLE", 1)
    lengths = read(save([*ROWS, {"text": "half a pair \ud83d", "id": 1}]))
    assert (listed(lengths), lengths.columns) == ([(6,), (8,), (9,), (10,)], ["messages", "text"])


def test_a_model_with_no_template_says_so(read, save, tiny):
    lengths = read(save(ROWS[:1]), model=tiny / "model")
    assert listed(lengths) == [(7,)]
    assert "no chat template" in lengths.remarks[0]


@pytest.mark.parametrize(
    ("text", "form", "cause"),
    [
        ('{"body": "sea"}', Form.SEQUENCE, r"columns are \['body'\]"),
        ('{"text": "sea"}', Form.PAIR, "needs chosen and rejected"),
        ('{"text": "sea"}\n{"text": "se', Form.SEQUENCE, "`datasets` cannot read it"),
        (LINES + '{"messages": [{"ro', Form.SEQUENCE, "row 4, .* is not JSON"),
        ('{"text": ""}', Form.SEQUENCE, "none of its rows holds any text"),
        (LINES + '{"messages": [{"role": "cat", "content": "a"}]}', Form.SEQUENCE, "row 4, .*No such role"),
        ('{"messages": ["sea"]}', Form.SEQUENCE, "row 1, messages .* must be a list of messages"),
        ("", Form.SEQUENCE, "it is empty"),
    ],
)
def test_bad_data_is_refused_with_its_cause(read, here, text, form, cause):
    (here / "rows.jsonl").write_text(text)
    with pytest.raises(DataError, match=cause):
        read(here / "rows.jsonl", form)


@pytest.fixture
def sorted_set(save):
    """Its lengths rise evenly from 3 to 102, and one in the middle is far longer."""
    counts = [1 + number // 40 for number in range(4000)]
    counts[2345] = 700
    return save({"text": words(count)} for count in counts)


def mean_of(lengths):
    return sum(length for (length,) in listed(lengths)) / len(listed(lengths))


def test_a_large_set_is_sampled_from_end_to_end(read, sorted_set, monkeypatch):
    monkeypatch.setattr(row_sample, "MOST_ROWS", 1200)
    monkeypatch.setattr(row_sample, "_ENOUGH_ROWS", 400)
    lengths = read(sorted_set)
    assert (lengths.coverage, lengths.samples, len(listed(lengths))) == (Coverage.RANDOM, 4000, 400)
    assert mean_of(lengths) == pytest.approx(52.5, rel=0.05)
    assert max(listed(lengths)) < (lengths.longest_seen,) == (702,)


def test_a_file_too_large_to_scan_is_read_at_even_steps(read, sorted_set, monkeypatch):
    monkeypatch.setattr(opening, "MOST_BYTES_HERE", 500_000)
    monkeypatch.setattr(text_files, "_EXCERPT_BYTES", 200_000)
    monkeypatch.setattr(text_files, "_PLACES_IN_AN_EXCERPT", 200)
    lengths = read(sorted_set)
    assert lengths.coverage is Coverage.RANDOM
    assert lengths.samples == pytest.approx(4000, rel=0.05)
    assert mean_of(lengths) == pytest.approx(52.5, rel=0.05)


@pytest.mark.parametrize(("name", "samples"), [("rows.parquet", 4000), ("rows.csv", None)])
def test_a_scan_that_stops_early_guesses_no_size(read, sorted_set, here, monkeypatch, name, samples):
    table = pd.read_json(sorted_set, lines=True)
    (table.to_csv if samples is None else table.to_parquet)(here / name)
    monkeypatch.setattr(opening, "MOST_BYTES_HERE", 50_000)
    lengths = read(here / name)
    assert (lengths.coverage, lengths.samples) == (Coverage.START, samples)


def test_a_repository_is_streamed_and_its_card_gives_its_size(save, here, chat_model, monkeypatch):
    """`datasets` opens a relative folder as it does a hub id."""
    save(ROWS * 200, "repository/train.jsonl")
    card = "---\ndataset_info:\n  splits:\n  - name: train\n    num_examples: 600\n---\n"
    (here / "repository" / "README.md").write_text(card)
    monkeypatch.setattr(opening, "_MOST_BYTES_FROM_THE_HUB", 100)
    question = Question(Source("repository"), [], Form.SEQUENCE, str(chat_model), "main", False)
    lengths = read_lengths(question, lambda stage, done: None)
    assert (lengths.coverage, lengths.samples, len(listed(lengths))) == (Coverage.START, 600, 256)
