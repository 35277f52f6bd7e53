import contextlib
import os
import weakref
from collections.abc import Iterable
from typing import Any, Self

import duckdb
from numpy.typing import NDArray

from tracer.analysis.replay.view import View
from tracer.failures import Failure
from tracer.reports.parts.provenance import caveats
from tracer.reports.sql import schema
from tracer.reports.sql.database import DEFAULT_MEMORY, Database, explained
from tracer.store.sets.opening import open_traces

_Path = str | os.PathLike[str]

TABLES: tuple[str, ...] = tuple(schema.TABLES)


class Trace:
    """This is an open trace, as `open` gives it. A table is loaded when it is first named."""

    def __init__(self, path: _Path | Iterable[_Path], *, memory_limit: int = DEFAULT_MEMORY) -> None:
        with contextlib.ExitStack() as stack, explained():
            self._view = View(stack.enter_context(open_traces(path)))
            self._database = stack.enter_context(Database(self._view, memory_limit))
            # Not when this object goes: relations may outlive it, as in `open(path).table("ops")`.
            self._close = weakref.finalize(self._database, stack.pop_all().close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Removes the temporary database. Arrays stay usable, and relations do not."""
        self._close()

    def _opened(self) -> Database:
        if not self._close.alive:
            raise Failure("the trace is closed", "Read it within the `with` block.")
        return self._database

    @property
    def warnings(self) -> list[str]:
        """Lists what is missing from the trace, or estimated. Damage is found as the tables are read."""
        self._opened()
        return caveats(self._view)

    def table(self, name: str) -> duckdb.DuckDBPyRelation:
        """Returns one of TABLES, in no particular order."""
        with explained():
            return self._opened().table(name)

    def sql(self, query: str) -> duckdb.DuckDBPyRelation:
        """Returns the result of a query over TABLES."""
        with explained():
            relation = self._opened().sql(query)
        if relation is None:
            raise Failure("the SQL gives no rows", "End it with a SELECT.")
        return relation

    def arrays(self, name: str, *columns: str) -> dict[str, NDArray[Any]]:
        """Returns columns of a table, by default all, in the table's order. One that has a null is a masked array."""
        with explained():
            relation = self.table(name)
            if unknown := [column for column in columns if column not in relation.columns]:
                raise Failure(f"{name} has no column {unknown[0]!r}", f"It has {', '.join(relation.columns)}.")
            chosen = ", ".join(f'"{column}"' for column in dict.fromkeys(columns or relation.columns))
            arrays: dict[str, Any] = relation.order(schema.TABLES[name].order).project(chosen).fetchnumpy()
            return arrays


def open(path: _Path | Iterable[_Path], *, memory_limit: int = DEFAULT_MEMORY) -> Trace:
    """Opens a file, a folder, a pattern or several as one trace. Past `memory_limit` bytes, DuckDB uses the disk."""
    return Trace(path, memory_limit=memory_limit)
