"""Trains the habits of `tests.support.habits` that use SFTTrainer, or those that are named."""

import sys

from trl import SFTTrainer

from tests.support.habits import train_each

train_each(SFTTrainer, sys.argv[1:])
