"""Describes each public interface as a set of facts, one to a line, so that a release can be compared with today."""

import dataclasses
import inspect
import json
import typing
from pathlib import Path

import click
from harness import output_of
from prometheus_client.parser import text_string_to_metric_families

import tensorsnoop
from released import agent_state
from tracer.agent.metrics import families
from tracer.cli import agent_file, main
from tracer.model.codes import Domain, Evidence, Gauge, Outcome, Provider, State, WindowState
from tracer.model.definitions import Origin
from tracer.model.schema import LAYOUTS
from tracer.store.format import packets
from tracer.store.format.notes import FIELDS

HERE = Path(__file__).parent
TRACES = HERE / "traces"


def released(name):
    return set((HERE / "surface" / f"{name}.txt").read_text().splitlines())


def commands():
    context = click.Context(main.tensorsnoop)
    named = {name: main.tensorsnoop.get_command(context, name) for name in main.tensorsnoop.list_commands(context)}
    for name, command in {"tensorsnoop": main.tensorsnoop, **named}.items():
        yield name
        for parameter in command.params:
            kind = "flag" if getattr(parameter, "is_flag", False) else parameter.type.name
            repeats = ", repeats" if parameter.multiple or parameter.nargs == -1 else ""
            for spelling in (*parameter.opts, *parameter.secondary_opts):
                yield f"{name} {spelling}: {kind}{repeats}{', required' if parameter.required else ''}"
                yield from (f"{name} {spelling} {choice}" for choice in getattr(parameter.type, "choices", ()))
    yield from (f"agent.toml [{table}] {key}" for table, keys in agent_file._KEYS.items() for key in keys)


def python():
    for name in tensorsnoop.__all__:
        yield f"tensorsnoop.{name}: {type(getattr(tensorsnoop, name)).__name__}"
    yield from (f"tensorsnoop.TABLES[{at}]: {name}" for at, name in enumerate(tensorsnoop.TABLES))
    members = {f"Trace.{name}": member for name, member in vars(tensorsnoop.Trace).items()}
    for name, member in {"open": tensorsnoop.open, "Error": tensorsnoop.Error, **members}.items():
        if not name.startswith("Trace._") or name in ("Trace.__init__", "Trace.__enter__", "Trace.__exit__"):
            yield f"{name}: {type(member).__name__}"
            for at, parameter in enumerate(inspect.signature(member).parameters.values() if callable(member) else ()):
                place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else at
                yield f"{name}({place}: {parameter.replace(annotation=parameter.empty)})"


def sql():
    with tensorsnoop.open(TRACES / "tensors.data") as trace:
        for name in tensorsnoop.TABLES:
            relation = trace.table(name)
            yield from (f"{name}.{c}: {kind}" for c, kind in zip(relation.columns, relation.types, strict=True))


def trace_format():
    yield f"magic: {packets.MAGIC!r}"
    yield from (f"packet {kind.name.lower()}: {kind.value}" for kind in packets.Kind)
    for name, layout in LAYOUTS.items():
        yield from (f"column {name}.{column}: {layout[column]}" for column in layout.names)
    codes = {"state": State, "source": Provider, "gauge": Gauge, "outcome": Outcome, "domain": Domain}
    for column, members in (codes | {"stretch": WindowState, "evidence": Evidence}).items():
        yield from (f"code {column}.{member.name.lower()}: {member.value}" for member in members)
    yield from (f"code origin: {member.value}" for member in Origin)
    for kind, names in FIELDS.items():
        fields = {field.name: field for field in dataclasses.fields(kind)}
        yield from (_key_fact(kind, key, fields[name]) for key, name in names.items())


def _key_fact(kind, key, field):
    """A key that has its default is left out of a trace, so the default is part of the format."""
    hint = typing.get_type_hints(kind)[field.name]
    spelled = inspect.formatannotation(hint).replace("typing.", "").replace("Optional[int]", "int | None")
    default = "" if field.default is dataclasses.MISSING else f" = {field.default!r}"
    return f"key {kind.__name__.lower()}.{key}: {spelled}{default}"


def metrics(text):
    for family in text_string_to_metric_families(text):
        yield f"{family.name}: {family.type}"
        for sample in family.samples:
            yield from (f"{sample.name}{{{label}}}" for label in sample.labels)
            yield from (f"{sample.name}{{{key}={sample.labels[key]}}}" for key in {"kind", "ending"} & {*sample.labels})


def metric_families():
    return list(families(agent_state.with_every_metric(), top_sites=10))


def metric_labels():
    """Describes the labels of every metric, including those that the live test of `metrics` gets no series of."""
    for family in metric_families():
        for sample in family.samples:
            yield sample.name
            yield from (f"{sample.name}{{{label}}}" for label in sample.labels)


def json_keys(path, value):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from json_keys(f"{path}.{key}", item)
    elif isinstance(value, list):
        for item in value:
            yield from json_keys(f"{path}[]", item)
    elif value is not None:
        yield f"{path}: {type(value).__name__}"


def live_json(target):
    """Describes the JSON of the commands that read a process. `target` runs tests/targets/steps.py."""
    for command in ("census", "why", "tls", "doctor"):
        yield from json_keys(command, json.loads(output_of(command, "-p", target.pid, "--json")))
    yield from json_keys("stacks", json.loads(output_of("stacks", "-p", target.pid, "--json")))
    yield from json_keys("why --heap", json.loads(output_of("why", "--heap", "-p", target.pid, "--json")))
    target.tell("train 1000000")
    for by in ("site", "op"):
        *_, last = output_of("top", "-p", target.pid, "--json", "--by", by, "-c", 2).splitlines()
        yield from json_keys(f"top --by {by}", json.loads(last))
