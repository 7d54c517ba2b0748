"""For each rule, files that trip it and the smallest change that does not."""

import json
import shlex
from pathlib import Path
from typing import NamedTuple

from ckptlaunch.models.catalogue import CATALOGUE, catalogue_name
from tests.support.commands import cli


class Case(NamedTuple):
    rule: str
    severity: str
    texts: tuple[str, ...]  # files, and last the rest of the command line
    fault: str  # replaced in every text to make the near miss
    repair: str
    refused_with: str | None = None  # what the real libraries raise; they take the near miss

    def write(self, repaired=False):
        """Writes the files into the working directory. Returns their names, and the other words."""
        assert any(self.fault in text for text in self.texts)
        *files, words = (text.replace(self.fault, self.repair) if repaired else text for text in self.texts)
        if files and "model_type" in files[-1]:  # what `--model .` reads
            Path("config.json").write_text(files.pop())
        names = [file_name(text) for text in files]
        for name, text in zip(names, files, strict=True):
            Path(name).write_text(text)
        return names, shlex.split(words)


def file_name(text):
    if text.startswith("import"):
        return "train.py"
    if text.startswith("{"):
        return "ds.json"
    return "accelerate.yaml" if "distributed_type" in text else "args.yaml"


def report(*arguments):
    result = cli("check", "--json", *arguments)
    assert result.exit_code in (0, 1), result.stderr
    answer = json.loads(result.stdout)
    assert result.exit_code == any(found["severity"] == "error" for found in answer["findings"])
    return answer


def findings(*arguments):
    return report(*arguments)["findings"]


def faults(*arguments):
    """The rules that give an error or a warning."""
    return [found["rule"] for found in findings(*arguments) if found["severity"] != "note"]


def fsdp(version, *lines, top=""):
    chosen = {
        line.partition(":")[0]: line
        for line in ("auto_wrap_policy: TRANSFORMER_BASED_WRAP", "state_dict_type: FULL_STATE_DICT", *lines)
    }
    body = "".join(f"  fsdp_{line}\n" for line in chosen.values())
    return f"distributed_type: FSDP\nnum_processes: 2\n{top}fsdp_config:\n  fsdp_version: {version}\n{body}"


def inline(*lines, top=""):
    return f"distributed_type: DEEPSPEED\nnum_processes: 2\n{top}deepspeed_config:\n" + "".join(
        f"  {line}\n" for line in lines
    )


def zero(stage=2, inside=None, **top):
    automatic = dict.fromkeys(
        ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
    )
    gathers = {"stage3_gather_16bit_weights_on_model_save": True} if stage == 3 else {}
    return json.dumps(
        {**automatic, "zero_optimization": {"stage": stage, **gathers, **(inside or {})}, **top}, indent=2
    )


def mesh(**sizes):
    return "parallelism_config:\n" + "".join(
        f"  parallelism_config_{key}: {size}\n" for key, size in sizes.items()
    )


def split(**sizes):
    return f"--model_init_kwargs '{json.dumps({'distributed_config': sizes})}'"


def stored_as(method):
    return json.dumps(
        CATALOGUE[catalogue_name("llama-3.1-8b")] | {"quantization_config": {"quant_method": method}}
    )


DDP = "distributed_type: MULTI_GPU\nnum_processes: 2\n"
NODES = "distributed_type: MULTI_GPU\nnum_processes: 16\nnum_machines: 2\nmain_process_ip: 10.0.0.1\n"
WITH_FILE = inline("deepspeed_config_file: ds.json")
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
LLAMA = "--model llama-3.1-8b --gpu-type a100-80gb"
SMALL_BATCH = "--bf16 --per_device_train_batch_size 1 --activation_checkpointing"
QLORA = "-- --use_peft --load_in_4bit --dtype bfloat16"
FOUR_BIT_MODEL = json.dumps(
    CATALOGUE[catalogue_name("llama-3.1-8b")]
    | {"quantization_config": {"load_in_4bit": True, "bnb_4bit_quant_storage": "uint8"}}
)
REENTRANT = """--activation_checkpointing --activation_checkpointing_kwargs '{"use_reentrant": true}'"""
SYNCED = """--accelerator_config '{"gradient_accumulation_kwargs": {"sync_each_batch": true}}'"""
MESH = "parallelism_config:\n  parallelism_config_dp_shard_size: 4\n"
ADAM = {"type": "AdamW", "params": {"lr": 0.001}}
WARMUP = {"type": "WarmupLR", "params": {"warmup_num_steps": 0}}
RING = fsdp(2, top=mesh(cp_size=2))
ULYSSES = inline("zero_stage: 3", top=mesh(sp_size=2, sp_attn_implementation="sdpa"))
AUTOTP = zero(inside={"gather_16bit_weights_on_model_save": True}, tensor_parallel={"autotp_size": 2})
NVME = zero(
    3, {"offload_param": {"device": "nvme", "nvme_path": "swap", "buffer_count": 20, "buffer_size": 1000}}
)
SFT = "--trainer trl --"
GRPO = "num_generations: 8\nper_device_train_batch_size: 1\ngradient_accumulation_steps: 4\nbf16: true\n"
ACCUMULATES = "-- --deepspeed ds.json --gradient_accumulation_steps 2"
RESUMES = "-- --resume_from_checkpoint out/checkpoint-5"
FACTORY = "stage: sft\nfinetuning_type: full\nbf16: true\n"
AXOLOTL = "base_model: smollm2-135m\nsequence_len: 512\n"
MISMATCH = "mismatch TrainingArguments"

# fmt: off
CASES = [
    Case("duplicate-key", "warning", (DDP + "num_processes: 4\n", ""), "num_processes: 4\n", ""),
    Case("invalid-json", "error", (zero().replace("2\n", "2,\n"), ""), "2,", "2", "Expecting property name"),
    Case("invalid-json", "error", (zero().replace("2\n", "2 // why\n"), ""), "// why", "", "Expecting ','"),
    Case("missing-file", "warning", (WITH_FILE.replace("ds.json", "gone.json"), ""),
         "deepspeed_config_file: gone.json", "zero_stage: 2", "existing deepspeed config"),
    Case("unused-deepspeed-file", "warning", (inline("zero_stage: 2"), zero(), ""),
         "zero_stage: 2", "deepspeed_config_file: ds.json"),
    Case("yaml-number-read-as-text", "warning", ("learning_rate: 2e-5\n", ""),
         "2e-5", "2.0e-5", "not supported between"),
    Case("accelerate-unknown-key", "error", (DDP + "num_machine: 1\n", ""),
         "num_machine:", "num_machines:", "unknown keys"),
    Case("accelerate-nested-key-ignored", "warning", (fsdp(1, "backward_prefetch_policy: BACKWARD_PRE"), ""),
         "prefetch_policy", "prefetch"),
    Case("accelerate-setting-ignored", "warning", (DDP + "rdzv_backend: c10d\n", ""), "c10d", "static"),
    Case("accelerate-setting-ignored", "warning", (fsdp(2).replace("FSDP", "MULTI_GPU"), ""), "MULTI_GPU", "FSDP"),
    Case("accelerate-setting-ignored", "warning", (fsdp(2).replace("FSDP", "null"), ""), "null", "FSDP"),
    Case("accelerate-invalid-value", "error", (DDP + "mixed_precision: no\n", ""),
         ": no", ": 'no'", "no attribute 'lower'"),
    Case("accelerate-invalid-value", "error", (DDP.lower(), ""),
         "multi_gpu", "MULTI_GPU", "not a valid DistributedType"),
    Case("accelerate-invalid-value", "error", (DDP + "gpu_ids: [0, 1]\n", ""),
         "[0, 1]", "0,1", "no attribute 'split'"),
    Case("precision-overruled", "warning", (DDP + "mixed_precision: fp16\n", "-- --bf16"), "--bf16", "--fp16"),
    Case("num-processes-missing", "warning", ("distributed_type: MULTI_GPU\n", ""),
         "MULTI_GPU", "'NO'", "pass in `--num_processes`"),
    Case("num-processes-is-total", "error", (NODES.replace("16", "15"), ""), "15", "16"),
    Case("num-processes-is-total", "error", (DDP + "gpu_ids: '0'\n", ""), "'0'", "'0,1'", "Less than two GPU ids"),
    Case("num-processes-is-total", "warning", (NODES, "--gpus 32"), "32", "16"),
    Case("rendezvous-fails", "error", (NODES + "machine_rank: 2\n", ""), "rank: 2", "rank: 1"),
    Case("rendezvous-fails", "warning", (NODES.replace("10.0.0.1", "null"), ""), "null", "10.0.0.1"),
    Case("accidental-dataparallel", "warning", ("distributed_type: 'NO'\ngpu_ids: all\n", "--gpus 4"), "all", "'0'"),
    Case("multi-cpu-starts-one-process", "warning", (DDP.replace("GPU", "CPU"), ""), ": 2", ": 1"),
    Case("parallelism-mismatch", "error", (fsdp(2, top=MESH), ""), "size: 4", "size: 2", "does not match"),
    Case("nccl-p2p-hang", "warning", (DDP, "--gpu-type rtx-3090"), "3090", "4090"),
    Case("fsdp-invalid-value", "error", (fsdp(1, "sharding_strategy: 6"), ""),
         ": 6", ": 2", "not a valid ShardingStrategy"),
    Case("fsdp-invalid-value", "error", (fsdp(2, "sync_module_states: false"), ""),
         "false", "true", "sync_module_states"),
    Case("fsdp-version-key-mixup", "error", (fsdp(2, "reshard_after_forward: FULL_SHARD"), ""),
         "FULL_SHARD", "true", "invalid truth value"),
    Case("fsdp-version-key-mixup", "warning", (fsdp(1, "reshard_after_forward: SHARD_GRAD_OP"), ""),
         "reshard_after_forward", "sharding_strategy"),
    Case("fsdp-default-strategy", "note", (fsdp(2).replace("fsdp_version", "#"), ""), "#", "fsdp_version"),
    Case("fsdp-no-wrap-policy", "warning", (fsdp(2, "auto_wrap_policy: NO_WRAP"), ""),
         "NO_WRAP", "TRANSFORMER_BASED_WRAP"),
    Case("fsdp-no-wrap-policy", "error", (fsdp(2, "auto_wrap_policy: NO_WRAP", "activation_checkpointing: true"), ""),
         "NO_WRAP", "TRANSFORMER_BASED_WRAP", "not callable"),
    Case("fsdp-wrong-layer-class", "error",
         (fsdp(2, "transformer_layer_cls_to_wrap: OPTDecoderLayer"), LLAMA + " --mode lora"),
         "OPT", "Llama", "Could not find the transformer layer class"),
    Case("fsdp-wrong-layer-class", "error", (fsdp(2, "transformer_layer_cls_to_wrap: LlamaMLP, Embedding"), ""),
         ", ", ",", "Could not find the transformer layer class"),
    Case("sharded-state-dict-saves-nothing", "warning", (fsdp(2, "state_dict_type: null"), ""),
         "version: 2", "version: 1"),
    Case("sharded-state-dict-saves-nothing", "error", (fsdp(2, "state_dict_type: 3"), "-- --save_only_model"),
         "type: 3", "type: 1", "save_only_model option is not compatible"),
    Case("double-checkpointing", "error",
         (fsdp(2, "activation_checkpointing: true"), "-- --activation_checkpointing"),
         "ing: true", "ing: false", "can't both be set"),
    Case("double-checkpointing", "error", (fsdp(2, "activation_checkpointing: true"), "--trainer trl -- --seed 1"),
         "--seed 1", "--activation_checkpointing false", "can't both be set"),
    Case("fsdp2-checkpoint-dropout-wrong-gradients", "error",
         (fsdp(2, "activation_checkpointing: true"),
          "-- --use_peft --lora_dropout 0.1 --activation_checkpointing false"),
         "0.1", "0"),
    Case("fsdp-accumulation-unshards-gradients", "warning", (fsdp(2), "-- --gradient_accumulation_steps 4"),
         " 4", f" 4 {SYNCED}"),
    Case("lora-fsdp1-orig-params", "warning", (fsdp(1, "use_orig_params: true"), "--mode lora"), "true", "false"),
    Case("trainer-fsdp-flag", "warning", (fsdp(2), "-- --fsdp full_shard"), "--fsdp full_shard", "--seed 1"),
    Case("trainer-fsdp-flag", "error", (DDP, "-- --fsdp hybrid_shard"),
         "hybrid", "full", "only available with FSDP1"),
    Case("deepspeed-unknown-key", "error", (zero(inside={"overlap_com": True}), ""), "_com", "_comm", "Extra inputs"),
    Case("deepspeed-removed-key", "error", (zero(amp={}), ""), "amp", "aio", "has been removed"),
    Case("deepspeed-removed-key", "error", (zero(inside={"cpu_offload": True, **OFFLOAD}), ""),
         "cpu_offload", "overlap_comm", "Cannot provide deprecated"),
    Case("deepspeed-key-ignored", "warning", (zero(steps_per_prnt=5), ""), "prnt", "print"),
    Case("deepspeed-invalid-value", "error", (zero(fp16={"min_loss_scale": 0.5}), ""), "0.5", "1", "min_loss_scale"),
    Case("deepspeed-invalid-value", "error", (zero(train_micro_batch_size_per_gpu="8"), ""),
         '"8"', "8", "not supported between"),
    Case("deepspeed-invalid-value", "error", (inline("offload_optimizer_device: disk"), ""),
         "disk", "none", "offload_optimizer.device"),
    Case("deepspeed-optimizer-or-scheduler", "error", (zero(scheduler=WARMUP), ""), ": 0", ": 1", "positive integer"),
    Case("deepspeed-file-plus-yaml-keys", "error", (WITH_FILE + "mixed_precision: 'no'\n", zero(), ""),
         "'no'", "null", "will be ignored"),
    Case("deepspeed-missing-key", "error", (zero().replace("zation", "sation"), ""),
         "sation", "zation", "specify the ZeRO"),
    Case("deepspeed-missing-key", "error",
         (WITH_FILE, zero().replace("gradient_acc", "_acc"), "-- --gradient_accumulation_steps 2"),
         '"_acc', '"gradient_acc', MISMATCH),
    Case("deepspeed-auto-not-filled", "error", (WITH_FILE, zero(inside={"sub_group_size": "auto"}), ""),
         "sub_group_size", "reduce_bucket_size", "not found in kwargs"),
    Case("deepspeed-trainer-mismatch", "error",
         (zero(train_micro_batch_size_per_gpu=2), "-- --per_device_train_batch_size 4"),
         "size 4", "size 2", MISMATCH),
    Case("deepspeed-trainer-mismatch", "error", (zero(optimizer=ADAM), "-- --seed 1"),
         "--seed 1", "--learning_rate 1e-3", MISMATCH),
    Case("deepspeed-trainer-mismatch", "error",
         (inline("zero_stage: 2", top="mixed_precision: bf16\n"), "-- --seed 1"), "--seed 1", "--bf16", MISMATCH),
    Case("deepspeed-trainer-mismatch", "error",
         (inline("gradient_accumulation_steps: 1"), "-- --gradient_accumulation_steps 4"), ": 1", ": 4", MISMATCH),
    Case("deepspeed-batch-arithmetic", "error",
         (WITH_FILE, zero(train_batch_size=8, train_micro_batch_size_per_gpu=8, gradient_accumulation_steps=1), ""),
         'size": 8', 'size": 16', "Check batch related"),
    Case("deepspeed-precision-conflict", "error", (DDP + "mixed_precision: bf16\n", zero(fp16={"enabled": True}), ""),
         ": bf16", ": fp16", "cannot be set to"),
    Case("deepspeed-no-op-setting", "warning", (zero(inside={"offload_param": {"device": "cpu"}}), ""), ": 2", ": 3"),
    Case("deepspeed-no-op-setting", "warning", (zero(activation_checkpointing={"cpu_checkpointing": True}), ""),
         "activation_checkpointing", "_comment"),
    Case("deepspeed-nvme-without-path", "error", (zero(3, {"offload_param": {"device": "nvme"}}), ""),
         '"nvme"', '"nvme", "nvme_path": "/scratch"'),
    Case("zero3-saves-no-weights", "warning", (inline("zero_stage: 3"), ""),
         ": 3", ": 3\n  zero3_save_16bit_model: true"),
    Case("zero3-saves-no-weights", "warning", (inline("zero_stage: 3"), "--mode lora --versions transformers=4.56"),
         "4.56", "5.0"),
    Case("deepspeed-replaces-optimizer", "warning", (zero(inside=OFFLOAD), "-- --optim lion_8bit"),
         "lion_8bit", "adamw_torch"),
    Case("cpu-adam-needs-compiler", "note", (zero(inside=OFFLOAD, zero_force_ds_cpu_optimizer=True), ""),
         "true", "false"),
    Case("moe-zero3-hang", "error",
         (zero(3), "--model deepseek-v2-lite --gpus 8 --mode lora --versions transformers=4.56"),
         '"stage": 3', '"stage": 3, "leaf_module": {"classes": ["DeepseekV2MoE"]}'),
    Case("removed-trainer-argument", "error", ("-- --evaluation_strategy no",),
         "evaluation", "eval", "not used by the HfArgumentParser"),
    Case("removed-trainer-argument", "error", ("warmup_ratio: 0.1\n", "--versions transformers=5.15"),
         "5.15", "5.14"),
    Case("removed-trainer-argument", "error", ("--trainer trl -- --max_seq_length 512",),
         "max_seq_", "max_", "not used by the HfArgumentParser"),
    Case("misspelt-argument", "warning", ("lerning_rate: 0.1\nseed: 1\n", ""),
         "lerning", "learning", "not used by the HfArgumentParser"),
    Case("invalid-argument", "error", ("save_strategy: no\n", ""), ": no", ": 'no'", "not a valid SaveStrategy"),
    Case("invalid-argument", "error", ("optim: adamw\n", ""), "adamw", "adamw_torch", "not a valid OptimizerNames"),
    Case("conflicting-arguments", "error", ("-- --bf16 --fp16",), " --fp16", "", "At most one of fp16 and bf16"),
    Case("conflicting-arguments", "error", ("-- --load_best_model_at_end --eval_strategy epoch",),
         "epoch", "steps", "strategy to match"),
    Case("eval-batch-larger", "warning", ("-- --eval_strategy steps --per_device_train_batch_size 2",), " 2", " 8"),
    Case("trl-truncates", "note", ("-- --use_peft",), "--use_peft", "--use_peft --max_length 4096"),
    Case("needs-newer-gpu", "warning", (DDP + "mixed_precision: bf16\n", "--gpu-type t4"), "t4", "a10"),
    Case("needs-newer-gpu", "error", ("--gpu-type t4 -- --attn_implementation flash_attention_2",), "t4", "l4"),
    Case("fp16-overflow", "warning", (DDP, f"{LLAMA} --mode lora -- --fp16"), "--fp16", "--bf16"),
    Case("fp16-trainable-weights", "error", (DDP, "-- --fp16 --dtype float16"), "float16", "float32"),
    Case("fp16-qlora-in-old-trl", "error",
         (DDP, "--trainer trl --versions trl=1.17.1 -- --use_peft --load_in_4bit --fp16"), "1.17.1", "1.20.0"),
    Case("hidden-fp32-weights", "warning", ("-- --use_peft",), "--use_peft", "--use_peft --dtype bfloat16"),
    Case("device-map-under-launcher", "error", (DDP, "-- --device_map auto"), ": 2", ": 1"),
    Case("reentrant-checkpoint-ddp", "error", (DDP, f"-- --use_peft {REENTRANT}"), "true", "false"),
    Case("reentrant-by-accident", "warning", (f"-- {REENTRANT}".replace("use_reentrant", "preserve_rng_state"),),
         "preserve_rng_state", "offload"),
    Case("reentrant-frozen-inputs", "warning",
         ("--mode lora --versions transformers=4.56 -- --gradient_checkpointing",), "4.56", "5.0"),
    Case("peft-zero3-checkpoint-mode", "error",
         (zero(3), "--mode lora --versions deepspeed=0.19.2 -- --activation_checkpointing"), "19.2", "19.3"),
    Case("qlora-integer-storage", "error", (fsdp(1), QLORA), "--dtype", "--bnb_4bit_quant_storage bfloat16 --dtype"),
    Case("qlora-integer-storage", "warning", (fsdp(2), QLORA),
         "--dtype", "--bnb_4bit_quant_storage bfloat16 --dtype"),
    Case("fsdp-mixed-dtypes", "error", (fsdp(1), f"{QLORA} --bnb_4bit_quant_storage float32"), "float32", "bfloat16"),
    Case("optimizer-cannot-shard", "error", (fsdp(2), "-- --optim adamw_8bit"), "version: 2", "version: 1"),
    Case("optimizer-cannot-shard", "warning", (fsdp(2), "-- --optim adafactor"), "adafactor", "adamw_torch"),
    Case("fsdp-mixed-dtypes", "error", (fsdp(2), f"{QLORA} --bf16 --bnb_4bit_quant_storage float32"),
         "float32", "bfloat16"),
    Case("fsdp1-resume-drops-adapters", "warning", (fsdp(1), "--mode lora"), "version: 1", "version: 2"),
    Case("fsdp1-qlora-needs-autocast", "error", (fsdp(1), f"--trainer transformers {QLORA} --bf16 false"),
         "false", "true"),
    Case("fsdp1-cannot-save-optimizer", "warning", (fsdp(1), "-- --optim adamw_8bit"),
         "8bit", "8bit --save_only_model"),
    Case("fsdp1-offload-drops-gradients", "error",
         (fsdp(1, "offload_params: true"), f"-- {SYNCED} --gradient_accumulation_steps 4"), "version: 1", "version: 2"),
    Case("quantised-checkpoint-cannot-shard", "error", (fsdp(2), FOUR_BIT_MODEL, "--model . -- --use_peft --bf16"),
         "uint8", "bfloat16"),
    Case("deepspeed-widens-weights", "warning", (zero(), "-- --torch_dtype bfloat16 --bf16 false"), "false", "true"),
    Case("quantised-buffers-not-sharded", "warning", (fsdp(2), "--mode qlora --quant gptq"), "gptq", "nf4"),
    Case("fsdp1-adapters-in-own-loop", "warning", (fsdp(1), "--mode lora --trainer custom"), "lora", "full"),
    Case("dropout-on-fused-experts", "warning",
         (DDP, "--model qwen3-30b-a3b -- --use_peft --lora_target_modules all-linear --lora_dropout 0.1"), "0.1", "0"),
    Case("longer-than-positions", "warning", (DDP, "--model gpt2-xl -- --max_length 2048"), "2048", "1024"),
    Case("does-not-fit", "error", (DDP, f"{LLAMA} --mode full -- {SMALL_BATCH}"), "full", "lora"),
    Case("host-memory-exhausted", "error",
         (WITH_FILE, zero(3, OFFLOAD), f"{LLAMA} --host-memory 64GiB -- {SMALL_BATCH}"), "64GiB", "512GiB"),
    Case("logits-dominate-memory", "warning", (DDP, f"{LLAMA} --mode lora --seq-len 64k -- {SMALL_BATCH}"),
         "--bf16", "--bf16 --use_liger_kernel"),
    Case("every-rank-loads-full-model", "warning", (fsdp(2, "cpu_ram_efficient_loading: false"), ""),
         "false", "true"),
    Case("quantised-load-not-sharded", "error", (fsdp(2), "--model llama-3.1-70b --mode qlora --gpu-type rtx-4090"),
         "rtx-4090", "h200"),
    Case("qlora-skips-moe-experts", "warning",
         (DDP, "--model mixtral-8x7b-v0.1 --mode qlora --versions transformers=5.0"), "5.0", "4.56"),
    Case("not-estimated", "warning", (zero(3, {"zero_hpz_partition_size": 8}), f"{LLAMA} --gpus 16"), ": 8", ": 1"),
    Case("model-overflows-fp16", "warning", (DDP, "--model gemma-2-2b --gpu-type t4 -- --fp16"),
         "gemma-2-2b", "llama-3.2-1b"),
    Case("longer-than-positions", "warning", (DDP, "--model qwen3-8b -- --max_length 65536"), "65536", "32768"),
    Case("saved-module-unties-weights", "warning",
         (DDP, "--model llama-3.2-1b -- --use_peft --lora_modules_to_save lm_head"), "3.2-1b", "3.1-8b"),
    Case("checkpoint-is-already-quantised", "error", (DDP, stored_as("fp8"), f"--model . {QLORA}"),
         " --load_in_4bit", ""),
    Case("checkpoint-cannot-be-trained", "error", (DDP, stored_as("fbgemm_fp8"), "--model . -- --use_peft"),
         "fbgemm_fp8", "fp8"),
    Case("layer-takes-no-adapter", "error",
         (DDP, "--model qwen3-30b-a3b -- --use_peft --use_dora --lora_target_modules all-linear"),
         "all-linear", "q_proj"),
    Case("needs-newer-gpu", "error", ("--gpu-type a100 -- --attn_implementation kernels-community/flash-attn3",),
         "a100", "h100"),

    Case("parallelism-mismatch", "error",
         (fsdp(2, top=mesh(cp_size=2, dp_replicate_size=2)).replace("processes: 2", "processes: 4"), ""),
         "dp_replicate", "dp_shard"),
    Case("context-parallel-attention", "error", (RING, "--model gemma-3-1b-it"), "gemma-3-1b-it", "llama-3.2-1b"),
    Case("context-parallel-attention", "error", (RING, "-- --attn_implementation flash_attention_2"),
         "flash_attention_2", "sdpa"),
    Case("context-parallel-task", "error", (RING, "--task dpo"), "dpo", "sft"),
    Case("context-parallel-left-padding", "error", (RING, "-- --padding_side left"), "left", "right"),
    Case("context-parallel-left-padding", "error", (RING, "import x\ntokenizer.padding_side = 'left'\n", ""),
         "left", "right"),
    Case("context-parallel-joins-documents", "error", (RING, "-- --padding_free true"), "free true", "free false"),
    Case("context-parallel-joins-documents", "error", (RING, "import x\nSFTConfig(packing=True)\n", ""),
         "True", "False"),
    Case("sequence-does-not-divide", "error", (RING, f"{SFT} --pad_to_multiple_of 3"), "of 3", "of 4"),
    Case("sequence-does-not-divide", "warning", (RING, f"{SFT} --pad_to_multiple_of 2"), "of 2", "of 8"),
    Case("sequence-does-not-divide", "error", (ULYSSES, f"{SFT} --bf16"), "--bf16", "--pad_to_multiple_of 2"),
    Case("sequence-split-wrong-trainer", "error", (RING, "-- --num_generations 8"), "cp_size", "dp_shard_size"),
    Case("sequence-split-wrong-trainer", "error", (RING, "import x\nDPOTrainer()\n", ""), "DPO", "SFT"),
    Case("context-parallel-partial-logits", "warning", (RING, "import x\nTrainer(compute_metrics=f)\n", ""),
         "=f", "=None"),
    Case("ulysses-skips-epochs", "error", (ULYSSES, "-- --num_train_epochs 2"), "epochs 2", "epochs 1"),
    Case("ulysses-cannot-resume", "error", (ULYSSES, "-- --resume_from_checkpoint out --save_strategy steps"),
         "steps", "epoch"),
    Case("ulysses-drops-mask", "error", (ULYSSES, "--model gemma-3-1b-it"), "sdpa", "flash_attention_2"),
    Case("ulysses-drops-mask", "error", (ULYSSES, "-- --padding_free true"), "true", "false"),
    Case("ulysses-changes-the-loss", "warning", (ULYSSES, "-- --gradient_accumulation_steps 4"), "steps 4", "steps 1"),
    Case("ulysses-refused", "error", (ULYSSES, "--gpus 4"), "gpus 4", "gpus 2"),
    Case("ulysses-refused", "error", (ULYSSES, "--model smollm2-135m"), "smollm2-135m", "llama-3.2-1b"),
    Case("ulysses-refused", "error", (ULYSSES, "-- --attn_implementation eager"), "eager", "sdpa"),
    Case("ulysses-refused", "error", (ULYSSES, f"{SFT} --loss_type dft"), "dft", "nll"),
    Case("ulysses-evaluates-whole", "warning", (ULYSSES, "-- --eval_strategy steps"), "steps", "no"),
    Case("deepspeed-tiling", "error", (DDP, "import x\nTiledMLP.apply()\n", ""), ": 2", ": 1"),
    Case("deepspeed-tiling", "warning", (DDP, "import x\nTiledFusedLogitsLoss.apply()\n", ""), "Tiled", "Own"),
    Case("split-model-cannot-resume", "error", (DDP, f"-- {split(tp_size=2)} --bf16"), "--bf16", "--save_only_model"),
    Case("split-model-cannot-resume", "error",
         (DDP, "import x\nAutoModel.from_pretrained(m, distributed_config=DistributedConfig(tp_size=2))\n", ""),
         "tp_size=2", "tp_size=1"),
    Case("split-model-mismatch", "error", (DDP, f"-- {split(tp_size=4)}"), ": 4", ": 2"),
    Case("split-model-mismatch", "error", (fsdp(2), f"-- {split(tp_size=2)}"), ": FSDP", ": MULTI_GPU"),
    Case("split-model-mismatch", "error", (DDP, f"-- {split(fsdp_size=2, ep_size=4)}"), ": 4", ": 2"),
    Case("split-model-mismatch", "error", (DDP, f"--model smollm2-135m -- {split(tp_size=2)}"),
         "smollm2-135m", "llama-3.2-1b"),
    Case("split-model-mismatch", "error", (fsdp(2, top=mesh(tp_size=2)), "-- --bf16"), "tp_size", "dp_shard_size"),
    Case("split-model-holds-more", "warning", (DDP, f"-- {split(tp_size=2)} --dtype bfloat16"), "bfloat16", "float32"),
    Case("split-model-holds-more", "warning", (DDP, f"-- {split(fsdp_size=2)} --gradient_accumulation_steps 4"),
         "steps 4", f"steps 4 {SYNCED}"),
    Case("split-model-breaks-adapters", "error", (DDP, f"{QLORA} {split(tp_size=2)}"), " --load_in_4bit", ""),
    Case("split-model-breaks-adapters", "error",
         (DDP, f"--model qwen3-30b-a3b -- --use_peft {split(ep_size=2)} --lora_target_modules all-linear"),
         "all-linear", "q_proj"),
    Case("batched-experts-in-training", "warning", ("-- --experts_implementation batched_mm",), "batched", "grouped"),
    Case("autotp-trains-wrongly", "error", (AUTOTP, "--trainer trl"), "trl", "transformers"),
    Case("autotp-trains-wrongly", "error", (AUTOTP, "--trainer transformers --mode lora"), "lora", "full"),
    Case("autotp-trains-wrongly", "warning", (AUTOTP.replace("true", "false"), "--trainer transformers"),
         "false", "true"),
    Case("autoep-saves-no-model", "error", (zero(expert_parallel={"enabled": True, "autoep_size": 2}), ""),
         "true", "false"),
    Case("nvme-resume-is-inexact", "error", (NVME, "-- --resume_from_checkpoint out"), '"nvme"', '"cpu"'),
    Case("nvme-resume-is-inexact", "warning", (NVME, "-- --save_strategy steps"), "strategy steps", "strategy no"),
    Case("nvme-buffers-too-small", "error", (NVME, f"{LLAMA} --gpus 8"), ": 1000", ": 100000000"),
    Case("nvme-buffers-too-small", "warning", (NVME.replace(": 20", ": 5"), ""), ": 5", ": 20"),
    Case("nvme-folder-is-wiped", "note", (NVME, ""), '"nvme"', '"cpu"'),
    Case("trl-argument-missing", "error", ("-- --num_generations 8 --max_prompt_length 512",),
         " --max_prompt_length 512", ""),
    Case("trl-argument-missing", "warning", (GRPO + "max_prompt_length: 512\n", "--versions trl=0.28"), "0.28", "0.27"),
    Case("trl-argument-missing", "warning", (GRPO + "vllm_mode: server\n", "--versions trl=0.17"), "0.17", "0.18"),
    Case("trl-argument-missing", "warning", (GRPO + "max_length: 512\n", ""), "max_length", "max_completion_length"),
    Case("vllm-share-too-small", "error",
         (GRPO + "use_vllm: true\nvllm_gpu_memory_utilization: 0.1\n", f"{LLAMA} --gpus 2 --mode lora"), "0.1", "0.3"),
    Case("trl-groups-do-not-divide", "error", (GRPO, "--gpus 3"), "gpus 3", "gpus 2"),
    Case("trl-groups-do-not-divide", "error", (GRPO, "--gpus 2 --versions trl=0.16.1"), "0.16.1", "0.17"),
    Case("trl-groups-do-not-divide", "note", (GRPO, ""), "steps: 4", "steps: 8"),
    Case("precomputed-reference-under-zero3", "error",
         (zero(3), "--versions trl=1.8 -- --precompute_ref_log_probs"), "1.8", "1.9"),
    Case("trl-refuses", "error", ("-- --desirable_weight 2 --per_device_train_batch_size 1",), "size 1", "size 2"),
    Case("trl-refuses", "error", (GRPO + "sync_ref_model: true\nbeta: 0\n", ""), "beta: 0", "beta: 0.1"),
    Case("trl-refuses", "error", (GRPO + "use_vllm: true\ntop_p: 0.9\n", "--versions trl=1.20"), "1.20", "1.16"),
    Case("trl-refuses", "error", (GRPO + "use_vllm: true\nvllm_tensor_parallel_size: 4\n", "--gpus 6"),
         "gpus 6", "gpus 8"),
    Case("trl-refuses", "error", (GRPO + "reward_funcs: [a, b]\nreward_weights: [1]\n", ""), "[1]", "[1, 2]"),
    Case("trl-old-default", "warning", ("--versions trl=0.18 -- --use_peft",), "0.18", "0.19"),
    Case("trl-old-default", "note", ("--versions trl=0.21 -- --use_peft",), "0.21", "0.22"),
    Case("resume-from-weights-alone", "warning", (zero(), f"{RESUMES} --save_only_model true"),
         "model true", "model false"),
    Case("resume-from-weights-alone", "warning", (f"{RESUMES} --save_only_model",), RESUMES, "--"),
    Case("resume-checkpoint-mismatch", "error", (zero(), "-- --resume_from_checkpoint ."),
         "checkpoint .", "checkpoint elsewhere"),
    Case("known-bad-release", "error", (zero(3), f"--versions transformers=4.47.0,deepspeed=0.16.2 {ACCUMULATES}"),
         "4.47.0", "4.47.1"),
    Case("known-bad-release", "error", (zero(), f"--versions transformers=4.46.1,deepspeed=0.16.0 {ACCUMULATES}"),
         ",deepspeed=0.16.0", ""),
    Case("known-bad-release", "warning",
         (zero(), f"--trainer custom --versions accelerate=1.8,deepspeed=0.17 {ACCUMULATES}"), "1.8", "1.9"),
    Case("known-bad-release", "error", (DDP, "--versions transformers=4.46.2"), "4.46.2", "4.46.3"),
    Case("known-bad-release", "error", (f"--versions transformers=4.46.3,torch=2.6 {RESUMES}",), "2.6", "2.5.1"),
    Case("known-bad-release", "error", (f"--versions transformers=4.53,torch=2.5.1 {RESUMES}",), "2.5.1", "2.6"),
    Case("deepspeed-overrules-loop", "warning",
         (inline("zero_stage: 2", "gradient_accumulation_steps: 1"),
          "--trainer custom -- --gradient_accumulation_steps 8"), "steps: 1", "steps: 8"),
    Case("deepspeed-overrules-loop", "warning", (zero(gradient_clipping=1), "--trainer custom -- --max_grad_norm 0.3"),
         "0.3", "1"),
    Case("adapter-on-tied-weights", "warning",
         ("--model llama-3.2-1b -- --use_peft --lora_target_modules q_proj lm_head",), "3.2-1b", "3.1-8b"),
    Case("framework-refuses", "error", (FACTORY + "quantization_bit: 4\n", ""), ": full", ": lora"),
    Case("framework-refuses", "error", (FACTORY + "pure_bf16: true\ndeepspeed: ds_z3_config.json\n", ""), "z3", "z2"),
    Case("framework-refuses", "error", (AXOLOTL + "adapter: qlora\n", ""), "qlora", "lora"),
    Case("framework-refuses", "error", (AXOLOTL + "sample_packing: true\nrl: dpo\n", ""), "true", "false"),
    Case("framework-refuses", "warning", (AXOLOTL + "fsdp: [full_shard]\nfsdp_config: {fsdp_version: 2}\n", ""),
         "fsdp: [full_shard]\n", ""),
    Case("misspelt-recipe-key", "warning", (FACTORY + "cutof_len: 512\n", ""), "cutof_", "cutoff_"),
    Case("misspelt-recipe-key", "warning", (AXOLOTL + "per_device_train_batch_size: 4\n", ""),
         "per_device_train", "micro"),
    Case("least-hardware-needed", "note", (FACTORY, "--model 7b"), "7b", "7b --gpu-type h200"),
]
# fmt: on


def case_id(case):
    return f"{case.rule}-{CASES.index(case)}"
