# accelerate's config, written by ckptlaunch. launch.sh passes it with the training arguments that go with it.
compute_environment: "LOCAL_MACHINE"  # not SageMaker
distributed_type: "FSDP"  # fsdp: weights, gradients and optimizer state are sharded; ddp would need 849.0 GiB
num_processes: 32  # one for each GPU, over all nodes
num_machines: 4  # nodes
machine_rank: 0  # launch.sh passes each node's own, with the main node's address
mixed_precision: "bf16"  # the job's precision
fsdp_config:
  fsdp_version: 2  # accelerate would use 1 by default
  fsdp_auto_wrap_policy: "TRANSFORMER_BASED_WRAP"  # gather one block at a time, not the whole model
  fsdp_reshard_after_forward: true  # free each block's weights between forward and backward
  fsdp_offload_params: false  # the shards stay on the GPU
  fsdp_cpu_ram_efficient_loading: true  # every rank loads the weights, but rank 0's are the ones that are sharded
  fsdp_sync_module_states: true  # goes with the line above
  fsdp_state_dict_type: "FULL_STATE_DICT"  # with a sharded one, save_model() writes no weights
  fsdp_activation_checkpointing: false  # the Trainer's is used; FSDP2's own gets dropout's gradients wrong
