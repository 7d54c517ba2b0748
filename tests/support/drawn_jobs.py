"""Hypothesis strategies for jobs on real model shapes."""

from hypothesis import strategies as st

from ckptlaunch.job.strategies import STRATEGIES

MODELS = (
    "135m",
    "1b",
    "8b",
    "gemma-2-2b",
    "Phi-3-mini-4k-instruct",
    "gpt2-xl",
    "DeepSeek-V2-Lite",
    "gpt-oss-20b",
)


@st.composite
def open_jobs(draw, models=MODELS):
    """Nothing about how to train is pinned."""
    gpus = draw(st.sampled_from([1, 2, 8, 16]))
    model = draw(st.sampled_from(models))
    modes = ["full", "lora"] if model == "gpt-oss-20b" else ["full", "lora", "qlora"]  # it is stored as MXFP4
    return {
        "model": model,
        "mode": draw(st.sampled_from(modes)),
        "task": draw(st.sampled_from(["sft", "sft", "dpo", "reward"])),
        "trainer": draw(st.sampled_from(["transformers", "trl"])),
        "seq_len": draw(st.sampled_from([128, 1000, 4096, 16384])),
        "gpus": gpus,
        "global_batch": gpus * draw(st.sampled_from([1, 2, 6])),
        "gpu_type": draw(st.sampled_from(["t4", "rtx-4090", "a100-80gb", "h100-80gb"])),
    }


@st.composite
def pinned_jobs(draw):
    job = draw(open_jobs())
    del job["global_batch"]
    strategy = draw(st.sampled_from([s for s in STRATEGIES if s != "single" or job["gpus"] == 1]))
    checkpointing = draw(st.sampled_from(["none", "full", 5]))
    state = {"zero1": ["optimizer"], "zero2": ["optimizer"], "single": [], "ddp": []}.get(
        strategy, ["optimizer", "params"]
    )
    job |= {
        "strategy": strategy,
        "fsdp_version": draw(st.sampled_from([1, 2])),
        "micro_batch": draw(st.integers(1, 4)),
        "grad_accum": draw(st.integers(1, 4)),
        "activation_checkpointing": checkpointing,
        "offload": state * draw(st.booleans())
        + ["activations"] * (checkpointing != "none" and draw(st.booleans())),
        "attention": draw(st.sampled_from(["sdpa", "eager", "flash"])),
        "sync_each_batch": draw(st.booleans()),
    }
    if job["fsdp_version"] == 1 and "params" in job["offload"]:
        job["sync_each_batch"] = False  # which would be refused
    return job
