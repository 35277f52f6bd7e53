"""Tells which sites of two recordings are the same code, after lines, files and folders have moved."""

import difflib
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from tracer.model.definitions import Frame

_ALIKE = 0.6
# Comparing every line with every other is for the few that were edited.
_MOST_COMPARISONS = 10_000

Item = TypeVar("Item")
Sites = dict[int, Frame]
# From some old sites and some new ones to those that are the same.
Rule = Callable[[list[int], list[int]], Iterable[tuple[int, int]]]


def _file(frame: Frame) -> str:
    return frame.file or frame.library or ""


def _code(frame: Frame) -> tuple[str | None, str]:
    return frame.name, "".join((frame.source or "").split())


def _grouped(sites: Sites, key: Callable[[Frame], Hashable]) -> dict[Hashable, list[int]]:
    """Each group is in the order of its lines."""
    groups = defaultdict(list)
    for number in sorted(sites, key=lambda number: sites[number].line or 0):
        groups[key(sites[number])].append(number)
    return dict(groups)


def _best_pairs(scored: Iterable[tuple[tuple[float, ...], Item, Item]]) -> dict[Item, Item]:
    pairs: dict[Item, Item] = {}
    taken = set()
    for _, old, new in sorted(scored, key=lambda each: each[0], reverse=True):
        if old not in pairs and new not in taken:
            pairs[old] = new
            taken.add(new)
    return pairs


def _common_end(one: str, other: str) -> int:
    pairs = zip(reversed(one.split("/")), reversed(other.split("/")), strict=False)
    return sum(itertools.takewhile(bool, (ours == theirs for ours, theirs in pairs)))


def _match_files(old: Sites, new: Sites) -> dict[str, str]:
    """Pairs files by the ends of their paths or, if they were renamed, by the code that they share."""
    codes: list[dict[str, set[Hashable]]] = [defaultdict(set), defaultdict(set)]
    for by_file, sites in zip(codes, (old, new), strict=True):
        for frame in sites.values():
            own = by_file[_file(frame)]
            if frame.source:
                own.add(_code(frame))
    same = {file: file for file in codes[0] if file in codes[1]}
    scored = []
    for ours in sorted(codes[0].keys() - same.keys()):
        for theirs in sorted(codes[1].keys() - same.keys()):
            common_end = _common_end(ours, theirs)
            shared = len(codes[0][ours] & codes[1][theirs]) / max(1, min(len(codes[0][ours]), len(codes[1][theirs])))
            if common_end or shared >= 0.5:
                scored.append(((common_end, shared), ours, theirs))
    return same | _best_pairs(scored)


class _Matcher:
    """Each rule sees only the sites that the surer ones before it have left."""

    def __init__(self, old: Sites, new: Sites) -> None:
        self._old, self._new, self._files = old, new, _match_files(old, new)
        self.pairs: dict[int, int] = {}
        self._within_files(lambda _: None, self._in_sequence)
        self._within_files(_code, lambda ours, theirs: zip(ours, theirs, strict=False), needs_source=True)
        self._within_files(lambda frame: _code(frame)[1], _only, needs_source=True)
        self._apply(_grouped(self._old, _code), _grouped(self._new, _code), _only, needs_source=True)
        self._within_files(lambda frame: frame.name, self._edited)
        self._within_files(lambda frame: frame.name, self._without_source)

    def _within_files(self, key: Callable[[Frame], Hashable], rule: Rule, needs_source: bool = False) -> None:
        old = _grouped(self._old, lambda frame: (self._files.get(_file(frame)), key(frame)))
        self._apply(old, _grouped(self._new, lambda frame: (_file(frame), key(frame))), rule, needs_source)

    def _apply(
        self, old: dict[Hashable, list[int]], new: dict[Hashable, list[int]], rule: Rule, needs_source: bool
    ) -> None:
        for key, ours in old.items():
            if key in new and (self._old[ours[0]].source or not needs_source):
                for before, after in list(rule(ours, new[key])):
                    self.pairs[before] = after
                    del self._old[before], self._new[after]

    def _in_sequence(self, ours: list[int], theirs: list[int]) -> Iterable[tuple[int, int]]:
        """Their neighbours tell apart lines that read the same."""
        ours, theirs = [n for n in ours if self._old[n].source], [n for n in theirs if self._new[n].source]
        codes = [_code(self._old[n]) for n in ours], [_code(self._new[n]) for n in theirs]
        for start, other, length in difflib.SequenceMatcher(None, *codes, autojunk=False).get_matching_blocks():
            yield from zip(ours[start : start + length], theirs[other : other + length], strict=True)

    def _edited(self, ours: list[int], theirs: list[int]) -> Iterable[tuple[int, int]]:
        if len(ours) * len(theirs) > _MOST_COMPARISONS:
            return ()
        scored = []
        for before, after in itertools.product(ours, theirs):
            was, now = self._old[before].source, self._new[after].source
            if was and now and (likeness := difflib.SequenceMatcher(None, was, now).ratio()) >= _ALIKE:
                scored.append(((likeness,), before, after))
        return _best_pairs(scored).items()

    def _without_source(self, ours: list[int], theirs: list[int]) -> Iterable[tuple[int, int]]:
        """Pairs sites in order if the function has as many as before, and otherwise by line."""
        if all(self._old[n].source for n in ours) and all(self._new[n].source for n in theirs):
            return ()
        if len(ours) == len(theirs):
            return zip(ours, theirs, strict=True)
        before, after = {self._old[n].line: n for n in ours}, {self._new[n].line: n for n in theirs}
        return [(number, after[line]) for line, number in before.items() if line in after]


def _only(ours: list[int], theirs: list[int]) -> Iterable[tuple[int, int]]:
    return [(ours[0], theirs[0])] if len(ours) == len(theirs) == 1 else []


def match_sites(old: Sequence[Frame | None], new: Sequence[Frame | None]) -> dict[int, int]:
    """Maps each index of `old` to one of `new`. None, which is having no frames, matches itself."""
    pairs = _Matcher(*({number: frame for number, frame in enumerate(sites) if frame} for sites in (old, new))).pairs
    return pairs | ({old.index(None): new.index(None)} if None in old and None in new else {})
