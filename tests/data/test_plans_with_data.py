"""`dataset` and a script's own data, from the command line through the child process to the plan."""

import json
import os
import shutil
import time

import datasets
import pytest

from ckptlaunch import Job, make_plan
from ckptlaunch.data import locating, measuring
from ckptlaunch.data.data_protocol import Coverage
from ckptlaunch.planning import plan_data
from tests.support.commands import cli, plan_json, refusal

READING = "Reading the lengths"
COUNTS = [8] * 30 + [38] * 9 + [198]  # words; a sample has two tokens more
TOKENS_AT_100 = 30 * 10 + 9 * 40 + 100


def texts(counts):
    return [{"text": " ".join(["sea"] * count)} for count in counts]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "train.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in texts(COUNTS)))
    return path


@pytest.fixture
def job(chat_model, here):
    return ("--model", chat_model, "--mode", "full", "--gpu-type", "h100", "--seq-len", 100)


def text_of(result):
    return " ".join(result.stdout.split())


def test_the_cost_counts_the_cards_of_a_vllm_server(here):
    job = ("--model", "Qwen/Qwen2.5-1.5B", "--task", "grpo", "--vllm", "server", "--gpu-type", "h100")
    speed = plan_json(*job, "--gpus", 2, "--vllm-gpus", 1, "--tokens", "1M", "--price", 2)["speed"]
    assert speed["cost"] == pytest.approx(speed["training_seconds"] / 3600 * 3 * 2)


def test_the_data_gives_the_tokens_the_time_and_the_cost(job, data):
    flags = (*job, "--dataset", data, "--micro-batch", 2, "--global-batch", 8)
    plan = plan_json(*flags, "--epochs", 2, "--price", 3)
    found = plan["data"]
    assert (plan["job"]["tokens"], plan["sources"]["tokens"]) == (2 * TOKENS_AT_100, "data set")
    assert (found["samples"], found["steps"], found["cut_share"]) == (40, 10, 1 / 40)
    assert [found["lengths"][name] for name in ("median", "p90", "longest")] == [10, 40, 200]
    widths = [min(count + 2, 100) for count in COUNTS]
    padded = sum(2 * max(one, other) for one in widths for other in widths)
    assert found["padding_share"] == pytest.approx(1 - 2 * 40 * sum(widths) / padded)
    assert found["packing_speedup"] > 4
    assert plan["speed"]["training_seconds"] == pytest.approx(10 * found["step_seconds"])
    assert plan["speed"]["cost"] == pytest.approx(plan["speed"]["training_seconds"] * 3 / 3600)
    assert "A length of 100 cuts 2.5% of the samples, which loses 12% of the tokens." in text_of(
        cli("plan", *flags)
    )


def test_stated_tokens_win_and_the_python_api_reads_the_data_too(chat_model, data):
    plan = make_plan(Job(model=str(chat_model), dataset=data, seq_len=100))
    assert plan.job.tokens == TOKENS_AT_100
    assert make_plan(plan.job).training_seconds == plan.training_seconds
    assert make_plan(Job(model=str(chat_model), dataset=data, tokens="1M")).job.tokens == 10**6


def test_compare_shows_the_data_once_and_times_each_plan(job, data):
    shown = text_of(cli("compare", *job, "--dataset", data, "--gpus", "1,2", "--price", 2))
    assert shown.count("has 40 samples, and all were measured") == 1
    assert f"To train on {TOKENS_AT_100} tokens" in shown


def test_a_reading_is_cached_until_the_file_or_the_tokenizer_changes(chat_model, save, here):
    shutil.copytree(chat_model, "model")
    path = save([{"messages": [{"role": "user", "content": "sea sea"}]}])
    flags = ("plan", "--json", "--model", "model", "--dataset", path)

    def tokens_and_whether_read(*more):
        result = cli(*flags, *more)
        return json.loads(result.stdout)["job"]["tokens"], READING in result.stderr

    before = sorted(here.rglob("*"))
    assert tokens_and_whether_read() == (5, True)
    assert sorted(here.rglob("*")) == before
    assert tokens_and_whether_read("--seq-len", 4) == (4, False)
    stat = path.stat()
    path.write_text(path.read_text().replace("sea sea", "a b c d"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert tokens_and_whether_read() == (7, True)
    (here / "model" / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert tokens_and_whether_read() == (4, True)


def test_a_samples_longest_is_not_taken_for_the_longest(job, data, monkeypatch):
    def as_a_sample(*question):
        return measuring.measure(*question)._replace(coverage=Coverage.RANDOM, samples=4000)

    monkeypatch.setattr(plan_data, "measure", as_a_sample)
    flags = (*job[:-2], "--seq-len", 2048, "--dataset", data)
    assert plan_json(*flags)["data"]["lengths"]["longest"] is None
    assert "there may be longer ones. A length of 2,048 cuts none of those that were measured." in text_of(
        cli("plan", *flags)
    )


def test_a_stored_plan_opens_and_runs_without_its_data(job, data, here):
    shutil.copy(data, "train.jsonl")
    first = plan_json(*job, "--dataset", here / "train.jsonl", "--out", "plan")
    assert first["job"]["dataset"] == "train.jsonl"
    assert plan_json("--plan", "plan")["speed"] == first["speed"]
    assert plan_json("--plan", "plan", "--epochs", 3)["job"]["tokens"] == 3 * TOKENS_AT_100
    (here / "train.jsonl").unlink()
    again = plan_json("--plan", "plan")
    assert (again["job"]["tokens"], again["data"]) == (TOKENS_AT_100, None)
    assert plan_json("--plan", "plan", "--epochs", 3)["job"]["tokens"] is None
    assert cli("run", "--plan", "plan", "--dry-run", "-m", "trl.scripts.sft").exit_code == 0


@pytest.fixture
def trl(chat_model, here):
    def trl(script, *arguments, flags=()):
        model = ("--model_name_or_path", chat_model, "--max_length", 100)
        return plan_json("--gpu-type", "h100", *flags, "-m", f"trl.scripts.{script}", *model, *arguments)

    return trl


def test_a_script_brings_its_data_its_epochs_and_its_packing(trl, data):
    own = ("sft", "--dataset_name", data.parent)
    assert trl(*own)["job"]["tokens"] == 3 * TOKENS_AT_100
    assert trl(*own, "--num_train_epochs", 0.5)["job"]["tokens"] == TOKENS_AT_100 / 2
    assert trl(*own, "--max_steps", 5)["job"]["tokens"] == 5 * 8 * TOKENS_AT_100 / 40
    assert trl(*own, "--padding_free")["data"]["padding_share"] == 0
    packed = trl(*own, "--packing", "--per_device_train_batch_size", 1)["data"]
    assert (packed["steps"], packed["padding_share"], packed["packing_speedup"]) == (3 * 8, 0, None)
    asked = trl(*own, flags=("--epochs", 1))
    assert asked["job"]["tokens"] == TOKENS_AT_100
    assert any("still trains for 3" in reason for reason in asked["reasons"])


def test_a_recipe_brings_its_data_too(chat_model, data, here):
    def planned(recipe, *flags):
        (here / "recipe.json").write_text(json.dumps(recipe))
        return plan_json("--job", "recipe.json", "--gpu-type", "h100", *flags)

    named = {"model_name_or_path": str(chat_model)}
    trls = named | {"dataset_name": str(data), "max_length": 100, "packing": False}
    assert planned(trls)["job"]["tokens"] == 3 * TOKENS_AT_100
    axolotls = {"base_model": str(chat_model), "sequence_len": 100, "micro_batch_size": 2, "num_epochs": 2}
    found = planned(
        axolotls | {"datasets": [{"path": str(data), "type": "completion"}], "sample_packing": True}
    )
    assert (found["job"]["tokens"], found["data"]["padding_share"]) == (2 * TOKENS_AT_100, 0)
    factorys = named | {
        "finetuning_type": "lora",
        "cutoff_len": 100,
        "dataset": "demo",
        "num_train_epochs": 4,
    }
    assert planned(factorys)["data"] is None
    assert planned(factorys, "--dataset", data)["job"]["tokens"] == 4 * TOKENS_AT_100


@pytest.mark.parametrize(
    "name", ["missing.jsonl", "someone/missing", "data", "/dev/stdin", "x" * 300, "~nobody9/x"]
)
def test_a_scripts_data_that_is_not_there_starts_no_process(trl, monkeypatch, name):
    monkeypatch.setattr(measuring, "_ask", None)
    plan = trl("sft", "--dataset_name", name)
    assert (plan["fits"], plan["data"], plan["job"]["tokens"]) == (True, None, None)


def test_a_scripts_bad_data_is_tried_once_and_a_jobs_is_an_error(trl, job, save, monkeypatch):
    path = save([{"body": "sea"}])
    assert "its columns are ['body']" in refusal("plan", *job, "--dataset", path)
    assert "Did you mean rows.jsonl?" in refusal("plan", *job, "--dataset", "row.jsonl")
    monkeypatch.setattr(measuring, "_ask", None)
    plan = trl("sft", "--dataset_name", path)
    assert plan["fits"]
    assert any("its columns are ['body']" in reason for reason in plan["reasons"])


def test_a_hub_that_does_not_answer_is_not_waited_for():
    assert locating._answer_within(0.01, lambda: time.sleep(60)) is None


def test_a_hub_data_set_that_was_downloaded_is_read_offline(job, data, here, monkeypatch):
    """`datasets` names the folder of a local repository as it does a hub one's, less the owner."""
    shutil.copytree(data.parent, "SeaWords")
    datasets.load_dataset("SeaWords", cache_dir="cache")
    (here / "cache" / "sea_words").rename(here / "cache" / "someone___sea_words")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(here / "cache"))
    [file] = locating.locate_data(locating.Source("someone/SeaWords"), 1).files
    assert len(datasets.Dataset.from_file(file)) == 40


def test_a_size_has_no_tokenizer_and_still_plans(data):
    plan = plan_json("--model", "1b", "--dataset", data)
    assert (plan["fits"], plan["job"]["tokens"]) == (True, None)
    assert "has no tokenizer" in plan["warnings"][-1]


def test_a_pair_is_two_sequences_and_a_reward_model_drops_long_ones(job, save):
    pairs = [{"chosen": row["text"], "rejected": "sea"} for row in texts([8, 198])]
    flags = (*job, "--dataset", save(pairs))
    assert plan_json(*flags, "--task", "dpo")["job"]["tokens"] == 10 + 3 + 100 + 3
    assert plan_json(*flags, "--task", "reward")["job"]["tokens"] == 10 + 3


def test_each_prompt_is_used_for_all_its_generations_and_is_never_cut(job, data):
    flags = (*job[:-2], "--dataset", data, "--task", "grpo", "--num-generations", 4, "--completion-len", 50)
    roomy = plan_json(*flags, "--seq-len", 249)
    assert roomy["job"]["tokens"] == 4 * sum(1 + count + 50 for count in COUNTS)
    assert "long_prompts" not in roomy["not_understood"]
    short = plan_json(*flags, "--seq-len", 248)
    assert (short["verdict"], short["not_understood"][-1]) == ("unknown", "long_prompts")
