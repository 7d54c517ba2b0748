"""What the chunked loss, tiles, ring attention and kernels do to the estimate of real models."""

import pytest

from ckptlaunch import Job, make_plan
from ckptlaunch.common.units import GIB
from ckptlaunch.estimate.activations import profiles_of, work_of
from ckptlaunch.estimate.workload import workload_for

QWEN = {"model": "Qwen/Qwen3-8B", "mode": "full", "gpu_type": "h100-80gb", "gpus": 8, "kernels": "none"}
QWEN |= {"strategy": "fsdp", "micro_batch": 1, "grad_accum": 1, "activation_checkpointing": "full"}
QWEN |= {"offload": [], "seq_len": 32768, "loss": "fused", "mlp_tiles": 1, "context_parallel": 1}
LAYERS, HIDDEN, INTERMEDIATE, KEYS_AND_VALUES = 36, 4096, 12288, 2 * 8 * 128
GATHERS = {"parallelism_config": {"parallelism_config_cp_comm_strategy": "allgather"}}


def planned(**keys):
    return make_plan(Job(**QWEN | keys))


def workload(plan):
    return workload_for(plan.spec, plan.shape)


def rate(**keys):
    return planned(**keys).speed.tokens_per_second_per_gpu


def test_a_ring_divides_the_weights_over_all_its_ranks_and_counts_each_token_once():
    alone, shared = planned(), planned(context_parallel=4)
    assert shared.memory.phases["optimizer"] == alone.memory.phases["optimizer"]
    assert shared.speed.step_seconds * shared.speed.tokens_per_second_per_gpu == pytest.approx(32768 / 4)
    assert 0.8 * rate() < rate(context_parallel=4) < rate()


def test_a_ring_sends_keys_and_values_three_times_and_their_gradients_once():
    shard = 32768 // 4 * KEYS_AND_VALUES
    sent = work_of(workload(planned(context_parallel=4)), LAYERS, training=True).bytes_sent
    assert sent == LAYERS * (3 * 3 * shard * 2 + 4 * shard * 4)


def test_a_ring_that_leaves_its_node_waits_for_the_network():
    job = {"gpus": 16, "nodes": 2, "node_link": "100Gbps", "seq_len": 2**17}
    within, across = (planned(**job, context_parallel=ranks).speed for ranks in (8, 16))
    assert across.parts["communication"] > within.parts["communication"] + 1


def test_gathering_holds_the_whole_sequences_keys_in_place_of_two_shards():
    job = {"seq_len": 2**20, "context_parallel": 8, "mlp_tiles": 8}
    passing, gathering = planned(**job), planned(**job, accelerate=GATHERS)
    shard = 2**17 * KEYS_AND_VALUES * 2
    assert gathering.memory.phases["backward"] - passing.memory.phases["backward"] == (8 - 2) * shard


def test_tiles_lower_the_peak_and_cost_time():
    whole, tiled = planned(), planned(mlp_tiles=8)
    assert tiled.memory.phases["backward"] < whole.memory.phases["backward"] - GIB
    assert tiled.speed.step_seconds > whole.speed.step_seconds


def test_ligers_layers_keep_no_fp32_input_of_a_norm_and_no_activation():
    def kept(kernels):
        return profiles_of(workload(planned(kernels=kernels)), 0, training=True)[2].kept

    fp32_inputs = 2 * 32768 * HIDDEN * 4
    assert kept("none") - kept("liger") == fp32_inputs + 32768 * INTERMEDIATE * 2


def test_ligers_layers_are_not_counted_in_a_family_that_it_leaves_alone():
    job = {"model": "EleutherAI/pythia-160m", "seq_len": 2048, "loss": "plain"}
    assert planned(**job, kernels="liger").memory.phases == planned(**job).memory.phases


@pytest.mark.parametrize("keys", [{"mode": "qlora"}, {"mode": "lora", "lora_dora": True}])
def test_compile_takes_nothing_off_where_the_graph_may_break(keys):
    assert planned(**keys, compile=True).memory.phases == planned(**keys).memory.phases


def test_flash3_is_faster_than_flash_and_holds_the_same():
    assert planned(attention="flash3").memory.phases == planned(attention="flash").memory.phases
    assert rate(attention="flash3") > 1.2 * rate(attention="flash")


def test_experts_compute_in_the_width_that_the_strategy_gives_them():
    """Autocast passes them by, so fp32 weights are slow on one card, and not once FSDP gathers them in 16 bits."""
    job = {"model": "Qwen/Qwen3-30B-A3B", "seq_len": 8192, "dtype": "fp32", "mixed_precision": "bf16"}
    sharded, whole = (planned(**job, strategy=strategy).speed for strategy in ("fsdp", "ddp"))
    assert whole.parts["compute"] > 2 * sharded.parts["compute"]


def test_a_reference_is_gathered_within_its_node_under_hybrid_sharding():
    job = {"task": "dpo", "loss": "plain", "gpus": 32, "nodes": 4, "seq_len": 512, "node_link": "100Gbps"}
    hybrid, over_all = planned(**job, strategy="fsdp-hybrid"), planned(**job)
    assert hybrid.memory.parts["teacher"] == pytest.approx(4 * over_all.memory.parts["teacher"], rel=1e-3)

    def waits_more_than_without_it(plan):
        alone = planned(**job | {"task": "sft", "micro_batch": 2, "strategy": plan.job.strategy})
        return plan.speed.parts["communication"] - alone.speed.parts["communication"]

    over_the_network = 2 * hybrid.shape.parameters / 12.5e9
    assert waits_more_than_without_it(over_all) > 0.8 * over_the_network
    assert waits_more_than_without_it(hybrid) < 0.1 * over_the_network


def test_the_images_of_every_pass_of_a_step_wait_on_the_card():
    job = {
        "model": "Qwen/Qwen2.5-VL-7B-Instruct",
        "seq_len": 2048,
        "images": 1,
        "image_pixels": 28 * 28 * 1024,
    }
    two, ten = (planned(**job, grad_accum=passes, sync_each_batch=True) for passes in (2, 10))
    one_image = two.shape.vision.input_bytes(job["image_pixels"])
    assert ten.memory.phases["forward"] - two.memory.phases["forward"] == 8 * one_image > 0


def test_a_larger_evaluation_batch_takes_more_images_through_the_tower():
    job = {"model": "Qwen/Qwen2.5-VL-7B-Instruct", "seq_len": 4096, "images": 1, "attention": "eager"}
    job |= {"strategy": "single", "activation_checkpointing": "full", "offload": [], "grad_accum": 1}
    job |= {"gpu_type": "h200", "loss": "fused", "eval_batch": 4, "padded": True}
    small, large = (make_plan(Job(**job, micro_batch=size)).memory for size in (1, 4))
    assert small.phases["evaluation"] == pytest.approx(large.phases["evaluation"], abs=2**30)
