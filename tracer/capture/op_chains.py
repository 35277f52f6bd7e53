"""The names of ops, and the chains in which they nest."""

from collections.abc import Iterator

import numpy as np

from probes import layouts

UNKNOWN_OP = "[unknown]"
# torch.profiler leaves these out (c10::ObservedOperators), so that the counts of the two agree.
UNOBSERVED = frozenset(
    [f"aten::{name}" for name in ("size", "is_leaf", "output_nr", "_version", "is_complex")]
    + [f"profiler::_record_function_{name}" for name in ("enter", "enter_new", "exit")]
)


class OpChains:
    def __init__(self) -> None:
        self._names = [UNKNOWN_OP]
        self._numbers: dict[str | None, int] = {None: layouts.BOXED_OP}
        self._chains: dict[int, tuple[str, ...]] = {layouts.NO_CHAIN: ()}
        self.unobserved: set[int] = set()

    def number(self, name: str | None) -> int:
        """What a probe's cookie calls the op."""
        if name not in self._numbers:
            self._numbers[name] = len(self._names)
            self._names.append(name or UNKNOWN_OP)
        return self._numbers[name]

    def learn(self, data: bytes) -> int:
        _, op, key, parent, text = np.frombuffer(data, layouts.CHAIN, 1)[0].item()
        name = text.partition(b"\0")[0].decode(errors="replace") if op == layouts.BOXED_OP else self._names[op]
        if name in UNOBSERVED:
            self.unobserved.add(key)
        self._chains[key] = self[parent] if name in UNOBSERVED else (*self[parent], name)
        return int(key)

    def __getitem__(self, key: int) -> tuple[str, ...]:
        return self._chains.get(key, (UNKNOWN_OP,))

    def __iter__(self) -> Iterator[int]:
        return iter(self._chains)
