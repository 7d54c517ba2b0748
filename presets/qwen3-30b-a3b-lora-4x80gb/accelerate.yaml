# accelerate's config, written by ckptlaunch. launch.sh passes it with the training arguments that go with it.
compute_environment: "LOCAL_MACHINE"  # not SageMaker
distributed_type: "DEEPSPEED"  # zero1: optimizer state is sharded; ddp would take 10% longer
num_processes: 4  # one for each GPU, over all nodes
num_machines: 1  # nodes
main_process_ip: "127.0.0.1"  # the ranks of one node meet over loopback
main_process_port: 0  # any free port
deepspeed_config:
  deepspeed_config_file: "deepspeed.json"  # holds the stage, precision and offload: accelerate refuses them in both files
  zero3_init_flag: false  # only stage 3 shards weights
