"""The real libraries do what the rules say that they do."""

import json
import re
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import transformers

from ckptlaunch.libraries import accelerate_keys, deepspeed_keys
from tests.check import real_libraries as real
from tests.check.check_cases import CASES, DDP, NODES, case_id, findings, fsdp, inline, zero

pytestmark = pytest.mark.usefixtures("here")
TOKENS = torch.arange(16).view(2, 8)


def write(text, name="accelerate.yaml"):
    Path(name).write_text(text)
    return name


def errors(*files):
    return [found for found in findings(*files) if found["severity"] == "error"]


def refuses(attempt, *arguments):
    try:
        attempt(*arguments)
    except Exception:
        return True
    return False


@pytest.mark.parametrize("case", [case for case in CASES if case.refused_with], ids=case_id)
def test_the_libraries_refuse_the_fault_and_take_the_near_miss(case):
    with pytest.raises(Exception, match=re.escape(case.refused_with)):
        real.start(*case.write())
    real.start(*case.write(repaired=True))


def test_deepspeed_values_are_errors_exactly_where_deepspeed_refuses_them():
    # One key of each kind in each section. compute_grad_norm and the like have conditions of their own.
    samples = {
        (section, str(kind)): key
        for section, keys in deepspeed_keys.STRICT.items()
        for key, kind in reversed(keys.items())
        if kind not in (object, float) and section != "bfloat16"
    }
    disagreements = []
    for (section, _), key in samples.items():
        for value in (True, 0, 2, -1, 0.5, 5e8, "2", "5e8", "true", "cpu", "CPU", None, []):
            config = place = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2}}
            for name in section.split("."):
                place = place.setdefault(name, {})
            place[key] = value
            if bool(errors(write(json.dumps(config), "ds.json"))) != refuses(
                real.deepspeed_engine_config, config
            ):
                disagreements.append((section, key, value))
    assert len(samples) >= 15
    assert disagreements == []


def test_accelerate_values_are_errors_exactly_where_accelerate_refuses_them():
    common = ("true", "no", "1", "'2'", "7", "other", "null")
    named = {
        "sharding_strategy": ("hybrid_shard",),
        "reshard_after_forward": ("FULL_SHARD",),
        "auto_wrap_policy": ("size_based_wrap",),
        "state_dict_type": accelerate_keys.STATE_DICT_TYPES,
        "backward_prefetch": ("NO_PREFETCH", "backward_post"),
        "sync_module_states": ("'false'",),
        **dict.fromkeys(("offload_params", "use_orig_params", "activation_checkpointing_offload"), ()),
    }
    texts = [
        fsdp(version, f"{key}: {value}")
        for version in (1, 2)
        for key, own in named.items()
        for value in (*common, *own)
    ]
    texts += [
        f"{DDP}{key}: {value}\n"
        for key in ("mixed_precision", "dynamo_backend")
        for value in (*common, "BF16", "eager")
    ]
    texts += [f"{DDP}num_machines: {value}\n" for value in ("1", "'1'", "one")]
    texts += [
        NODES.replace("16", "'16'"),
        DDP.replace("2", "'2'"),
        "distributed_type: NO\nnum_processes: 1\n",
    ]

    def start(name):
        variables = real.launched(name)[1]
        if "ACCELERATE_USE_FSDP" in variables:
            real.fsdp_plugin(variables)

    assert [text for text in texts if bool(errors(write(text))) != refuses(start, "accelerate.yaml")] == []


def test_ignored_keys_change_nothing_that_the_ranks_see():
    for plain, extra in (
        (fsdp(1), "  fsdp_backward_prefetch_policy: BACKWARD_PRE\n"),
        (
            inline("zero_stage: 3"),
            "  train_micro_batch_size_per_gpu: 4\n  offload_param_nvme_path: /scratch\n",
        ),
        (DDP, "enable_cpu_affinity: true\nfsdp_config: {fsdp_version: 2}\n"),
    ):
        before, after = (real.launched(write(text))[1].items() for text in (plain, plain + extra))
        assert {name for name, _ in before ^ after} <= {"ACCELERATE_CONFIG_DS_FIELDS"}  # a list of key names
    assert real.launched(write(DDP + "rdzv_backend: c10d\n"))[0].rdzv_backend == "static"
    assert real.launched(write(DDP + "num_processes: 4\n"))[0].num_processes == 4
    assert real.launched(write(NODES.replace("16", "15")))[0].nproc_per_node == "7"
    assert not hasattr(real.launched(write(DDP.replace("GPU", "CPU")))[0], "nproc_per_node")
    misspelt = {"train_batch_size": 1, "zero_optimisation": {"stage": 3}}
    assert real.deepspeed_engine_config(misspelt).zero_optimization_stage == 0


def test_fsdp_defaults_and_keys_of_the_other_version():
    def plugin(text):
        return real.fsdp_plugin(real.launched(write(text))[1])

    bare = plugin("distributed_type: FSDP\nnum_processes: 2\n")
    assert (bare.fsdp_version, bare.sharding_strategy.name) == (1, "FULL_SHARD")
    assert (bare.auto_wrap_policy, bare.use_orig_params, bare.cpu_ram_efficient_loading) == (None, True, True)
    assert plugin(fsdp(1, "reshard_after_forward: SHARD_GRAD_OP")).sharding_strategy.name == "FULL_SHARD"
    assert plugin(fsdp(2, "sharding_strategy: SHARD_GRAD_OP")).reshard_after_forward is True
    assert plugin(fsdp(2, "state_dict_type: null")).state_dict_type.name == "SHARDED_STATE_DICT"


def test_the_scripts_precision_beats_the_configs():
    with real.as_a_rank(real.launched(write(DDP + "mixed_precision: fp16\n"))[1]):
        assert real.training_arguments(["--bf16"]).mixed_precision == "bf16"
        assert real.training_arguments(["--fp16", "false"]).mixed_precision == "fp16"
        trl = real.training_arguments([], trl=True)
    assert (trl.mixed_precision, trl.activation_checkpointing, trl.max_length) == ("bf16", True, 1024)


def test_zero3_init_flag_does_not_stop_sharded_loading():
    with real.as_a_rank(real.launched(write(inline("zero_stage: 3", "zero3_init_flag: false")))[1]):
        arguments = real.training_arguments([])
        assert not arguments.deepspeed_plugin.zero3_init_flag
        assert transformers.integrations.is_deepspeed_zero3_enabled()


def test_zero3_refuses_a_device_map(tiny):
    write(zero(3), "ds.json")
    with real.as_a_rank({}):
        kept_alive = transformers.integrations.HfDeepSpeedConfig("ds.json")
        with pytest.raises(ValueError, match="not compatible with passing a `device_map`"):
            transformers.AutoModelForCausalLM.from_pretrained(tiny / "model", device_map="cpu")
        assert kept_alive.is_zero3()


@pytest.mark.parametrize(("dropout", "is_wrong"), [(0.3, True), (0.0, False)])
def test_fsdp2_checkpointing_with_dropout_gives_wrong_gradients(dropout, is_wrong):
    def gradients(checkpointed):
        model = real.tiny_llama(attention_dropout=dropout, use_cache=False).train()
        if checkpointed:
            plugin = real.fsdp_plugin(real.launched(write(fsdp(2, "activation_checkpointing: true")))[1])
            plugin.set_auto_wrap_policy(model)
            real.checkpoint_with_fsdp2(plugin, model)
        model(TOKENS, labels=TOKENS).loss.backward()
        return torch.cat([weight.grad.flatten() for weight in model.parameters()])

    assert torch.allclose(gradients(True), gradients(False), atol=1e-6) != is_wrong


def test_float16_gradients_cannot_be_unscaled():
    model, scaler = real.tiny_llama().half(), torch.amp.GradScaler("cpu")
    scaler.scale(model(TOKENS, labels=TOKENS).loss).backward()
    with pytest.raises(ValueError, match="Attempting to unscale FP16 gradients"):
        scaler.step(torch.optim.AdamW(model.parameters()))


@contextmanager
def one_rank():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore:.*use_reentrant")
def test_other_checkpoint_options_mean_reentrant_which_breaks_ddps_search(monkeypatch):
    def step(options):
        model = real.tiny_llama().train()
        model.activation_checkpointing_enable(options)
        wrapped = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        wrapped(TOKENS, labels=TOKENS).loss.backward()

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with one_rank():
        step({"use_reentrant": False})
        with pytest.raises(RuntimeError, match="mark a variable ready only once"):
            step({"preserve_rng_state": True})


@pytest.mark.parametrize(
    ("dtype", "message"),
    [
        (torch.uint8, "Cannot flatten integer dtype"),
        (torch.bfloat16, "uniform dtype"),
        (torch.float32, "uniform `requires_grad`"),
    ],
)
def test_fsdp1_cannot_flatten_unlike_weights(dtype, message, monkeypatch):
    from torch.distributed.fsdp import FullyShardedDataParallel

    frozen = torch.nn.Parameter(torch.zeros(4, dtype=dtype), requires_grad=False)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4))
    model.register_parameter("frozen", frozen)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with one_rank(), pytest.raises(ValueError, match=message):
        FullyShardedDataParallel(model, device_id=torch.device("cpu"))


def test_bitsandbytes_leaves_fused_experts_alone():
    from transformers.integrations import replace_with_bnb_linear

    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(num_attention_heads=8, **sizes))
    replace_with_bnb_linear(model, quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True))
    kinds = {name: type(weight).__name__ for name, weight in model.model.layers[0].named_parameters()}
    assert (kinds["self_attn.q_proj.weight"], kinds["mlp.experts.down_proj"]) == ("Params4bit", "Parameter")


def test_real_configs_have_errors_exactly_where_the_libraries_refuse_them(third_party_files):
    paths = sorted(path for path in (third_party_files / "configs").iterdir() if path.suffix != ".tsv")
    assert len(paths) == 71
    for path in paths:
        text, found = path.read_text(), findings(path)
        assert all(finding["line"] <= text.count("\n") + 1 for finding in found)
        # These warn of what only the rest of the command line can settle.
        undecided = {"missing-file", "deepspeed-auto-not-filled"} & {finding["rule"] for finding in found}
        is_json = text.lstrip().startswith("{")
        name = write(text, "ds.json" if is_json else "accelerate.yaml")
        flags = [] if "num_processes" in text else ["--num_processes", "1"]
        # One needs a library for GPUs, and one names the layers of another model than ours.
        if "fp8_config" not in text and "Qwen3_5Moe" not in text:
            refused = refuses(real.start, [name], [], flags)
            batch_fits_one_rank = path.name != "deepspeedai--DeepSpeedExamples--ds_config.json"
            assert refused == bool(errors(path) or undecided or not batch_fits_one_rank), path.name
