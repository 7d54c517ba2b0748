"""Seeds torch in every process. Older TRL draws the adapters before it sets the seed."""

import torch

torch.manual_seed(0)
