# accelerate's config, written by ckptlaunch. launch.sh passes it with the training arguments that go with it.
compute_environment: "LOCAL_MACHINE"  # not SageMaker
distributed_type: "MULTI_GPU"  # ddp: each GPU holds the whole model, and only gradients are exchanged
num_processes: 8  # one for each GPU, over all nodes
num_machines: 1  # nodes
main_process_ip: "127.0.0.1"  # the ranks of one node meet over loopback
main_process_port: 0  # any free port
mixed_precision: "bf16"  # the job's precision
