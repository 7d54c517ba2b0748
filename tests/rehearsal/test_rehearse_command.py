"""What `rehearse` shows, what it leaves behind, and how it fails."""

import pytest

from ckptlaunch import Job, make_plan
from ckptlaunch.cli.trace_report import chart
from tests.support.commands import cli, refusal
from tests.support.paths import SCRIPTS
from tests.support.rehearsing import peak, rehearsed, with_the_tiny_model, write_config

DESCRIBED = ("--model", "model", "--mode", "full", "--seq-len", 128)
LOOP = """\
import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM

accelerator = Accelerator()
model = AutoModelForCausalLM.from_pretrained("model", use_cache=False)
ids = torch.ones(1, 128, dtype=torch.long)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
for _ in range(5):
    outputs = model(ids, labels=ids, attention_mask=(torch.arange(128) < 100)[None])
    {}
    accelerator.backward(outputs.loss)
    optimizer.step()
    optimizer.zero_grad()
"""


def contents(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in (folder, *folder.rglob("*"))
    }


def test_a_rehearsal_reports_and_leaves_every_folder_untouched(tiny, here, warm_process):
    with_the_tiny_model(tiny, here)
    (here / "out" / "checkpoint-9").mkdir(parents=True)
    (here / "out" / "checkpoint-9" / "weights").write_text("a week of training")
    (here / "train.log").write_text("earlier\n")
    before = contents(here)
    earlier = warm_process.other_children()  # an older torch keeps its compile workers from another test
    result = cli("rehearse", SCRIPTS / "hard_coded_lora.py")
    assert result.exit_code == 0, result.stderr
    assert contents(here) == before
    assert set(warm_process.other_children()) <= set(earlier)
    assert "tracing step 2" in result.stderr
    for expected in ("Fits", "Traced peak", "the formula alone gives", "backward", "model.layers."):
        assert expected in result.stdout
    assert max(map(len, result.stdout.splitlines())) <= 80


def loop_with(folder, line, **config):
    write_config(folder / "model", "HuggingFaceTB/SmolLM2-135M", num_hidden_layers=2, **config)
    (folder / "train.py").write_text(LOOP.format(line))
    return (*DESCRIBED, "train.py")


def test_an_error_at_step_one_comes_with_the_scripts_own_traceback(here):
    message = refusal("rehearse", *loop_with(here, "outputs.logits @ torch.ones(3, 5)"))
    assert f'Traceback (most recent call last): File "{here}/train.py", line 11' in message
    assert "RuntimeError" in message
    assert "weightless" not in message
    assert "fake tensors" not in message


def test_code_that_needs_values_is_reported_as_that_with_a_way_on(here):
    message = refusal("rehearse", *loop_with(here, "outputs.logits.argmax(-1).unique()"))
    assert "cannot run on fake tensors" in message
    assert f'File "{here}/train.py", line 11' in message
    assert "--model model --mode full --seq-len 128" in message


def rehearsed_short_and_long(folder, line):
    """The reports on one job of 16,384 tokens, from a loop that feeds 128 and from one that feeds them all."""
    *_, script = loop_with(folder, line)
    (folder / "long.py").write_text((folder / script).read_text().replace("128", "16384"))
    job = ("--model", "model", "--mode", "full", "--seq-len", 16384, "--gpu-memory", "8GiB")
    short, long = (rehearsed(*job, name, exit_code=1) for name in (script, "long.py"))
    assert short["rehearsal"]["stand_ins"] == {"seq_len": {"traced": 128, "job": 16384}}
    assert long["rehearsal"]["stand_ins"] == {}
    return short, long


@pytest.mark.slow
def test_the_verdict_is_for_the_jobs_length_and_the_scripts_padding(here):
    short, long = rehearsed_short_and_long(here, "outputs = type(outputs)(loss=outputs.loss)")
    assert short["job"]["padded"]  # at a micro-batch of 1, which the planner takes to be unpadded
    assert short["rehearsal"]["traced_bytes"] < 2**30
    assert peak(short) == pytest.approx(long["rehearsal"]["traced_bytes"], rel=0.02)


@pytest.mark.slow
def test_the_verdict_from_a_short_trace_covers_a_loop_that_keeps_its_logits(here):
    short, long = rehearsed_short_and_long(here, "pass")
    assert short["job"]["keep_logits"]
    assert short["memory"]["required_bytes"] > long["rehearsal"]["traced_bytes"]


@pytest.mark.slow
@pytest.mark.cold  # the libraries bind the hub's functions as they are imported
def test_a_script_that_needs_a_gpu_a_tracker_and_the_hub_rehearses_without_them(here):
    report = rehearsed("--gpu-type", "t4", SCRIPTS / "for_a_gpu.py")
    job, stand_ins = report["job"], report["rehearsal"]["stand_ins"]
    assert (job["model"], job["mixed_precision"], job["kbit_upcast"]) == ("Qwen/Qwen2.5-0.5B", "fp16", True)
    assert stand_ins["quant"] == {"traced": "nf4", "job": "int8"}
    assert stand_ins["optimizer"] == {"traced": "adamw_bnb_8bit", "job": "paged_adamw_8bit"}
    # The peak is the formula's, corrected by the trace. That is sound if the two agree on the job that was traced.
    as_traced = {key: stand_in["traced"] for key, stand_in in stand_ins.items()}
    traced_job = job | as_traced | {"double_quant": False, "extra_memory": 0, "extra_resident": 0}
    formula = make_plan(Job(**traced_job)).to_dict()
    assert report["rehearsal"]["traced_bytes"] == pytest.approx(peak(formula), rel=0.03)
    assert not list(here.iterdir())


@pytest.mark.parametrize(
    ("limit", "said"),
    [(("--memory-limit", "20MiB"), "memory cap"), (("--time-limit", "0.2"), "time limit of 0.2 s")],
)
def test_a_limit_ends_the_rehearsal(here, warm_process, limit, said):
    earlier = warm_process.other_children()
    assert said in refusal("rehearse", *limit, *loop_with(here, "import time; time.sleep(60)"))
    assert set(warm_process.other_children()) <= set(earlier)


def test_bad_input_is_refused_before_the_script_runs(here):
    assert "No script is named" in refusal("rehearse")
    assert "a size such as" in refusal("rehearse", "--memory-limit", "lots", *loop_with(here, "pass"))


def test_the_chart_has_a_column_for_each_moment():
    lines = chart([(2**30, "forward")] * 8 + [(6 * 2**30, "loss"), (3 * 2**30, "backward")], " #")
    assert [line[14:] for line in lines] == [*["        #"] * 3, *["        ##"] * 2, "#" * 10, "forward-LB"]
    assert lines[0].startswith("    6.00 GiB |")


@pytest.mark.slow
def test_the_verdict_is_that_of_the_traced_figures(here):
    # This shows in backward alone, where the formula has no term for it.
    hook = "lambda grad: grad + torch.zeros(2**28).sum()"
    job = loop_with(here, f"model.model.embed_tokens.weight.register_hook({hook})")
    roomy = rehearsed(*job)
    card = int(roomy["memory"]["required_bytes"] / 0.98)
    report = rehearsed("--gpu-memory", card, *job)
    assert (roomy["verdict"], report["verdict"], report["fits"]) == ("fits", "tight", True)
    assert any("--headroom" in line for line in report["reasons"])
    assert any("by the formula, there is room" in line for line in report["reasons"])
