"""Arguments: a module of this package, its corpus folder, and libFuzzer's options."""

import hashlib
import importlib
import sys
from pathlib import Path

import atheris

name, corpus = sys.argv[1:3]
with atheris.instrument_imports(include=["symbolizer", "tracer"]):
    parser = importlib.import_module(f"fuzzing.{name}")
for seed in parser.seeds():
    Path(corpus, hashlib.sha1(seed).hexdigest()).write_bytes(seed)


def mutate(data, limit, seed):
    """Uses the module's own mutator, if it has one, for half of the inputs."""
    if seed % 2 and hasattr(parser, "mutate"):
        return parser.mutate(data, seed)[:limit]
    return atheris.Mutate(data, limit)[:limit]


atheris.Setup([sys.argv[0], *sys.argv[2:]], parser.check, custom_mutator=mutate)
atheris.Fuzz()
