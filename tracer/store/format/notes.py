"""Definitions as JSON. Each block of notes has what is new or has changed since the one before."""

import copy
import dataclasses
import functools
import itertools
import json
import operator
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

from tracer.model.definitions import Definitions, Frame, Holding, Input, Process, Recording, Signature, Stack
from tracer.store.format.sections import Damaged

Record = TypeVar("Record", Frame, Stack, Process, Recording, Holding, Input)
_MAX_ARGUMENTS = 255
_HINTS = {kind: typing.get_type_hints(kind) for kind in (Frame, Stack, Process, Recording, Holding, Input)}


def _as_json(record: Frame | Stack | Process | Recording | Holding | Input) -> dict[str, Any]:
    values = {name: getattr(record, name) for name in _HINTS[type(record)]}
    defaults = {field.name: field.default for field in dataclasses.fields(record)}
    return {name: value for name, value in values.items() if value is not defaults[name]}


def _signature_json(signature: Signature | None) -> list[Any]:
    assert signature
    return [signature.arguments, signature.lists, [_as_json(each) for each in signature.inputs], signature.cut]


class NoteTaker:
    """Remembers what one file has been told."""

    def __init__(self) -> None:
        self._told = Definitions()
        self._frames = self._revisions = 0
        self._stacks = len(self._told.stacks)
        self._signatures = self._names = 1
        self._renamings = 0

    def news(self, now: Definitions) -> bytes | None:
        told = self._told
        processes = {key: value for key, value in now.processes.items() if told.processes.get(key) != value}
        revised = sorted({number for number in now.revised_frames[self._revisions :] if number < self._frames})
        named = {*range(self._names, len(now.names)), *now.revised_names[self._renamings :]}
        notes = {
            "names": [[number, now.names[number]] for number in sorted(named)],
            "signatures": [_signature_json(signature) for signature in now.signatures[self._signatures :]],
            "revised_frames": [[number, _as_json(now.frames[number])] for number in revised],
            "recording": _as_json(now.recording) if now.recording != told.recording else None,
            "frames": [_as_json(frame) for frame in now.frames[self._frames :]],
            "stacks": [_as_json(stack) for stack in now.stacks[self._stacks :]],
            "holdings": [_as_json(holding) for holding in now.holdings[len(told.holdings) :]],
            "processes": [[key, _as_json(process)] for key, process in processes.items()],
            "threads": [[*key, name] for key, name in now.threads.items() if told.threads.get(key) != name],
        }
        self._frames, self._stacks = len(now.frames), len(now.stacks)
        self._revisions, self._renamings = len(now.revised_frames), len(now.revised_names)
        self._signatures, self._names = len(now.signatures), len(now.names)
        told.recording = copy.deepcopy(now.recording)
        told.processes = {key: dataclasses.replace(process) for key, process in now.processes.items()}
        told.holdings = list(now.holdings)
        told.threads = dict(now.threads)
        notes = {key: value for key, value in notes.items() if value}
        return json.dumps(notes, separators=(",", ":")).encode() if notes else None


@functools.cache
def _checker(hint: Any) -> Callable[[Any], bool]:
    container, inner = typing.get_origin(hint), typing.get_args(hint)
    if container in (types.UnionType, typing.Union):
        either = [_checker(choice) for choice in inner]
        return lambda value: any(check(value) for check in either)
    if container is dict:
        return lambda value: type(value) is dict and all(map(_checker(inner[1]), value.values()))
    if container is tuple and inner[-1] is not Ellipsis:
        checks = [_checker(member) for member in inner]
        return lambda value: (
            type(value) is list and len(value) == len(checks) and all(map(operator.call, checks, value))
        )
    if container is tuple and inner[0] is int:
        # The frames of stacks are most of the notes, and their range is checked later.
        return lambda value: type(value) is list and set(map(type, value)) <= {int}
    if container in (list, tuple):
        return lambda value: type(value) is list and all(map(_checker(inner[0]), value))
    if hint is int:
        return lambda value: type(value) is int and -(1 << 63) <= value < 1 << 64
    return lambda value: type(value) is hint


def _frozen(value: Any) -> Any:
    if type(value) is not list:
        return value
    return tuple(map(tuple, value)) if value and type(value[0]) is list else tuple(value)


def _from_json(kind: type[Record], fields: dict[str, Any]) -> Record:
    hints = _HINTS[kind]
    known = {name: value for name, value in fields.items() if name in hints}
    for name, value in known.items():
        if not _checker(hints[name])(value):
            raise ValueError(f"{name} has the wrong type")
    if kind in (Frame, Stack, Input):
        known = {name: _frozen(value) for name, value in known.items()}
    return kind(**known)


def _signature(arguments: int, lists: list[int], inputs: list[dict[str, Any]], cut: bool) -> Signature:
    signature = Signature(arguments, tuple(lists), tuple(_from_json(Input, each) for each in inputs), bool(cut))
    used = [*lists, *(each.argument for each in signature.inputs)]
    if type(arguments) is not int or arguments > _MAX_ARGUMENTS or not all(0 <= at < arguments for at in used):
        raise ValueError("an op has impossible arguments")
    return signature


def _names(named: list[Any], known: int) -> dict[int, str | None]:
    names = {int(number): None if name is None else str(name) for number, name in named}
    new = sorted(number for number in names if number >= known)
    if min(names, default=1) < 1 or new != list(range(known, known + len(new))):
        raise ValueError("a name has an impossible number")
    return names


def apply(raw: bytes, definitions: Definitions) -> None:
    """Changes nothing unless all of the notes are sound."""
    try:
        notes = json.loads(raw)
        recording = _from_json(Recording, notes["recording"]) if "recording" in notes else None
        frames = [_from_json(Frame, fields) for fields in notes.get("frames", ())]
        stacks = [_from_json(Stack, fields) for fields in notes.get("stacks", ())]
        processes = {int(key): _from_json(Process, fields) for key, fields in notes.get("processes", ())}
        threads = {(int(process), int(tid)): str(name) for process, tid, name in notes.get("threads", ())}
        holdings = [_from_json(Holding, fields) for fields in notes.get("holdings", ())]
        if not all(0 <= holding.stack < len(definitions.stacks) + len(stacks) for holding in holdings):
            raise ValueError("a holder has a stack that is not defined")
        revised = {int(key): _from_json(Frame, fields) for key, fields in notes.get("revised_frames", ())}
        used = revised.keys() | set(itertools.chain.from_iterable(stack.frames for stack in stacks))
        if used and not 0 <= min(used) <= max(used) < len(definitions.frames) + len(frames):
            raise ValueError("a stack has a frame that is not defined")
        signatures = [_signature(*fields) for fields in notes.get("signatures", ())]
        names = _names(notes.get("names", ()), len(definitions.names))
        name_count = max(len(definitions.names), max(names, default=0) + 1)
        if not all(0 <= stack.module < name_count for stack in stacks):
            raise ValueError("a stack has a module that is not defined")
        if not all(0 <= key < 1 << 32 for key in processes):
            raise ValueError("a process has an impossible number")
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise Damaged(f"a block of notes is malformed ({error})") from None
    definitions.recording = recording or definitions.recording
    definitions.frames += frames
    for number, frame in revised.items():
        definitions.frames[number] = frame
    definitions.stacks += stacks
    definitions.signatures += signatures
    definitions.names += [None] * (name_count - len(definitions.names))
    for number, name in names.items():
        definitions.names[number] = name
    definitions.processes |= processes
    definitions.holdings += holdings
    definitions.threads |= threads
