#!/bin/bash
K=k3Jd8sLq0PzX7vBn2MwT
export WANDB_API_KEY=$K
export DB_PASSWORD='tr0ub4dor&3xyz'
wandb login 9f8e7d6c5b4a39281706f5e4d3c2b1a098765432
uv run train.py --config configs/sft.yaml --hub_token Zq81mNb4Vc7Xs2Lk9Jh3 --run_name "$(notify --token Ab12Cd34Ef56Gh78Ij90)"
