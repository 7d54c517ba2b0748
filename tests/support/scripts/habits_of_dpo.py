"""Trains the habits of `tests.support.habits` that use DPOTrainer, or those that are named."""

import sys

from trl import DPOTrainer

from tests.support.habits import train_each

train_each(DPOTrainer, sys.argv[1:])
