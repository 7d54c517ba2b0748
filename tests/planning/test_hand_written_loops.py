"""What the planner may give a hand-written loop, with an Accelerator and without one."""

import pytest
import yaml

from ckptlaunch import InputError, render_files
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.schema import parse_values
from ckptlaunch.libraries.script import read_script
from ckptlaunch.planning.layers import Layer
from ckptlaunch.planning.planner import plan_request
from ckptlaunch.planning.request import Request

TOO_LARGE_UNSHARDED = {"model": "8b", "mode": "full", "seq_len": 512, "gpus": 8, "gpu_type": "h100-80gb"}
LOOP = """\
accelerator = Accelerator()
net = AutoModelForCausalLM.from_pretrained("model")
optimizer = torch.optim.AdamW(net.parameters())
{before}
net, optimizer, loader = accelerator.prepare(net, optimizer, loader)
for batch in loader:
    accelerator.backward(net(**batch).loss)
    torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
{after}
"""
OWN = """\
{imports}
model = AutoModelForCausalLM.from_pretrained("model")
{wrap}
model(batch).loss.backward()
"""


def plan_of(folder, source, **keys):
    (folder / "train.py").write_text(source)
    values = {key: value for key, value in (TOO_LARGE_UNSHARDED | keys).items() if value is not None}
    flags = Layer(Origin.FLAG, parse_values(values))
    return plan_request(Request(layers=(flags,), script=read_script([str(folder / "train.py")])))


def loop(after="", before=""):
    return LOOP.format(before=before, after=after)


def suggested(plan):
    return {key for suggestion in plan.suggestions for key in suggestion.change}


@pytest.mark.parametrize(
    "source",
    [
        loop("accelerator.unwrap_model(net).save_pretrained('out')"),
        loop("if accelerator.is_main_process: torch.save(net.state_dict(), 'out.pt')"),
        loop("def evaluate(m):\n    m.eval()\n    return m(**batch)\nevaluate(net)"),
        loop("print(sum(p.numel() for p in net.parameters()))", before="net.resize_token_embeddings(9)"),
        loop("if args.local_rank != -1: net(**batch)"),
    ],
)
def test_a_loop_that_is_shown_safe_is_sharded_without_a_pin(here, source):
    plan = plan_of(here, source)
    assert plan.fits
    assert plan.spec.layout.uses_fsdp2
    assert "Only `ckptlaunch run` applies whole weights" in render_files(plan)["launch.sh"]


@pytest.mark.parametrize(
    ("source", "line"),
    [
        (loop("if accelerator.is_main_process: net.generate(ids)"), 11),
        (loop("def sample(m):\n    m(ids)\nboss = accelerator.process_index == 0\nif boss: sample(net)"), 12),
        (loop("if rank != 0: sys.exit()\nnet(ids)"), 12),
        (loop("@accelerator.on_main_process\ndef sample():\n    net(ids)"), 13),
        (loop("plain = accelerator.unwrap_model(net)\nplain.merge_and_unload().save_pretrained('out')"), 12),
        (loop("kept = dict(net.named_parameters())\ntorch.save(kept, 'out.pt')"), 11),
        (loop("torch.save(net, 'out.pt')"), 11),
        (loop(before="reference = copy.deepcopy(net)"), 4),
    ],
)
def test_a_line_that_sharding_breaks_is_named_and_never_overruled(here, source, line):
    plan = plan_of(here, source)
    assert not plan.spec.layout.strategy.shards_weights
    assert "strategy" not in suggested(plan)
    assert f"train.py:{line} " in plan.reasons["strategy"]
    for strategy in ("fsdp", "zero3"):
        with pytest.raises(InputError, match=f"train.py:{line} "):
            plan_of(here, source, strategy=strategy)
    assert plan_of(here, source, backend="deepspeed").spec.layout.strategy.zero_stage < 3


@pytest.mark.parametrize(
    "source",
    [
        loop("net.generate(ids)"),
        loop("harness.evaluate(net)"),
        loop("net.lm_head.weight.norm()"),
        loop("torch.save(optimizer.state_dict(), 'state.pt')"),
        loop(before="net.to(accelerator.device)"),
        loop().replace("AdamW", "Muon"),
        loop().replace("net, optimizer, loader", "net, loader"),
        loop().replace("accelerator.prepare(", "helpers.set_up("),
    ],
)
def test_a_doubt_leaves_sharding_to_the_user(here, source):
    plan = plan_of(here, source)
    assert not plan.spec.layout.strategy.is_sharded
    [suggestion] = [each for each in plan.suggestions if "strategy" in each.change]
    assert "though" in suggestion.why
    assert any(
        "not known to work under fsdp" in line for line in plan_of(here, source, strategy="fsdp").warnings
    )


def test_zero3_is_refused_for_a_loop_that_loads_a_model_on_one_rank(here):
    source = loop(
        "if accelerator.is_main_process: AutoPeftModelForCausalLM.from_pretrained('out').merge_and_unload()"
    )
    assert plan_of(here, source).spec.layout.uses_fsdp2
    with pytest.raises(InputError, match=r"train\.py:11 loads a model on some ranks"):
        plan_of(here, source, strategy="zero3")


def test_deepspeed_is_refused_for_a_loop_that_bypasses_it(here):
    source = loop().replace("accelerator.backward(net(**batch).loss)", "net(**batch).loss.backward()")
    assert plan_of(here, source).spec.layout.uses_fsdp2
    with pytest.raises(InputError, match=r"train\.py:7 calls loss\.backward"):
        plan_of(here, source, backend="deepspeed")


def test_sharding_is_not_chosen_where_it_would_change_the_precision(here):
    plan = plan_of(here, loop().replace('"model"', '"model", dtype=torch.bfloat16'), mixed_precision="bf16")
    assert not plan.spec.layout.strategy.is_sharded
    assert "bf16 weights in fp32" in plan.reasons["strategy"]


@pytest.mark.parametrize(
    ("imports", "wrap", "strategy"),
    [
        ("from torch.nn.parallel import DistributedDataParallel as Copies", "model = Copies(model)", "ddp"),
        ("", "dist.init_process_group()", "ddp"),
        ("", "fully_shard(model)", "fsdp"),
        ("", "fully_shard(model, reshard_after_forward=False)", "fsdp-grad-op"),
        (
            "",
            "FullyShardedDataParallel(model, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP)",
            "fsdp-grad-op",
        ),
        ("", "deepspeed.initialize(model=model, config={'zero_optimization': {'stage': 3}})", "zero3"),
    ],
)
def test_a_script_that_parallelises_itself_is_described_and_given_nothing(here, imports, wrap, strategy):
    source = OWN.format(imports=imports, wrap=wrap)
    plan = plan_of(here, source, model="70b")
    assert (plan.job.strategy, plan.job.offload, plan.job.activation_checkpointing) == (strategy, (), "none")
    assert suggested(plan).isdisjoint(("strategy", "offload", "activation_checkpointing", "micro_batch"))
    files = render_files(plan)
    assert yaml.safe_load(files["accelerate.yaml"])["distributed_type"] == "MULTI_GPU"
    assert "deepspeed.json" not in files
    others = {"strategy": "zero1", "offload": "optimizer", "activation_checkpointing": "full"}
    others["backend"] = "fsdp" if strategy == "zero3" else "deepspeed"
    for key, value in others.items():
        with pytest.raises(InputError, match=f"{key} {value} cannot reach this script: .*train.py:3 calls"):
            plan_of(here, source, **{key: value})


def test_a_strategy_that_only_a_run_shows_is_taken_at_its_largest(here):
    source = OWN.format(imports="", wrap="if args.shard: fully_shard(model)")
    plan = plan_of(here, source)
    assert (plan.job.strategy, plan.not_understood) == ("ddp", ("own_training_loop",))
    assert plan_of(here, source, strategy="fsdp").job.strategy == "fsdp"


def test_a_loop_with_no_process_group_gets_one_rank(here):
    source = OWN.format(imports="", wrap="")
    plan = plan_of(here, source, gpus=None)
    assert (plan.job.strategy, plan.job.gpus, plan.fits) == ("single", 1, False)
    assert suggested(plan).isdisjoint(("gpus", "strategy", "offload"))
    for keys in ({"gpus": 2}, {"gpus": None, "strategy": "fsdp"}):
        with pytest.raises(InputError, match="no Accelerator and no process group"):
            plan_of(here, source, **keys)


def test_a_script_that_starts_its_own_ranks_is_refused(here):
    with pytest.raises(InputError, match="to start its own processes"):
        plan_of(here, OWN.format(imports="mp.spawn(main, nprocs=8)", wrap="dist.init_process_group()"))
