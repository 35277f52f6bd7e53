"""A target prints READY, then for each line of input calls that function and prints its result."""

import json
import sys


def serve(functions):
    print("READY", flush=True)
    for line in iter(sys.stdin.readline, ""):
        name, *arguments = line.split()
        arguments = [int(word) if word.lstrip("-").isdigit() else word for word in arguments]
        print("ANSWER", json.dumps(functions[name](*arguments)), flush=True)
