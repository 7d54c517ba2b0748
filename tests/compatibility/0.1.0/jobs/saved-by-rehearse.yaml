# Written by `ckptlaunch rehearse --save`. Save it again when the script or its arguments change.
model: model
mode: full
task: sft
seq_len: 32
mixed_precision: 'no'
attention: sdpa
padded: false
trainer: transformers
gpus: 1
gpu_type: t4
host_memory: 68719476736
