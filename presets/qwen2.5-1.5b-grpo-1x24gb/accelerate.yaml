# accelerate's config, written by ckptlaunch. launch.sh passes it with the training arguments that go with it.
compute_environment: "LOCAL_MACHINE"  # not SageMaker
distributed_type: "NO"  # single: one GPU holds everything
num_processes: 1  # one for each GPU, over all nodes
num_machines: 1  # nodes
mixed_precision: "bf16"  # the job's precision
