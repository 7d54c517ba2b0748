"""Trains the habits of `tests.support.habits` that use Trainer, or those that are named."""

import sys

from transformers import Trainer

from tests.support.habits import train_each

train_each(Trainer, sys.argv[1:])
