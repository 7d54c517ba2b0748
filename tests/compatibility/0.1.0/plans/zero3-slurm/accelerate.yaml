# accelerate's config, written by ckptlaunch. launch.sh passes it with the training arguments that go with it.
compute_environment: "LOCAL_MACHINE"  # not SageMaker
distributed_type: "DEEPSPEED"  # zero3: set by a flag
num_processes: 16  # one for each GPU, over all nodes
num_machines: 2  # nodes
machine_rank: 0  # launch.sh passes each node's own, with the main node's address
deepspeed_config:
  deepspeed_config_file: "deepspeed.json"  # holds the stage, precision and offload: accelerate refuses them in both files
  zero3_init_flag: true  # shard the weights as they load
  deepspeed_multinode_launcher: "standard"  # torchrun on each node, with no ssh
