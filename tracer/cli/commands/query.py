import sys

import click

from tracer.analysis.replay.view import View
from tracer.cli.options import memory_limit_option
from tracer.cli.output import print_lines, say
from tracer.cli.reading import reads_trace
from tracer.reports.parts.provenance import caveats


@click.command()
@reads_trace
@memory_limit_option
@click.argument("sql")
def query(view: View, as_json: bool, memory_limit: int, sql: str) -> None:
    """Run DuckDB's SQL over the trace's tables.

    They are allocations, ops, tensors, steps, samples, spans, gauges, out_of_memory, segments, cache_calls, processes,
    stacks, frames and recordings. With --json, each row is an object on a line of its own. An SQL of - is read from
    standard input.

    \b
      tensorsnoop query "DESCRIBE allocations"
      tensorsnoop query "SELECT site, sum(bytes) FROM allocations WHERE state = 'live' GROUP BY site"
      tensorsnoop query --json "SELECT name, shapes, self_ns FROM ops ORDER BY self_ns DESC LIMIT 5"
    """
    # Listing the commands imports this module, and should not wait for DuckDB.
    from tracer.reports.commands.query import QueryReport
    from tracer.reports.sql.database import Database, explained

    if sql == "-":
        sql = sys.stdin.buffer.read().decode(errors="replace")
    if not sql.strip():
        raise click.UsageError('the query is empty; try "DESCRIBE allocations"')
    with explained(), Database(view, memory_limit) as database:
        if result := database.stream(sql):
            report = QueryReport(result)
            print_lines(report.json_lines() if as_json else report.lines())
    for caveat in caveats(view):
        say(f"warning: {caveat}")
