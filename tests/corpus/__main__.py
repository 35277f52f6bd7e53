"""Runs one program until it is killed. Usage: python -m corpus NAME SEED LOG"""

import sys

import torch

from corpus import catalog, timing
from corpus.job import Job

name, seed, log = sys.argv[1:]
torch.set_num_threads(1)
torch.manual_seed(int(seed))
(catalog.programs() | timing.programs())[name].run(Job(f"{name} {seed}", log))
