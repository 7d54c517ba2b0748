"""The estimator's oracle: the peak of a job's real code, counted tensor by tensor.

It takes a job's keys and nothing else from planning. Dtypes, autocast and sharding are whatever transformers,
PEFT, accelerate and DeepSpeed make of those keys. What it shares with the product is `weightless.cuda_paths`,
which stands in for CUDA's attention and grouped products on the CPU.
"""
