"""Describes thread-local storage, as `tls` reports it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Variable:
    name: str
    symbol: str
    bytes: int
    offset: int


@dataclass
class TlsLibrary:
    path: str
    bytes: int
    initialized_bytes: int
    alignment: int
    static_flag: bool  # DF_STATIC_TLS, which a library also has if it only uses another's static storage.
    static_because: str | None
    loaded_at_startup: bool | None  # None where there is no process to tell.
    variables: list[Variable]

    @property
    def static(self) -> bool:
        return self.static_because is not None


@dataclass
class Survey:
    libraries: list[TlsLibrary]
    threads: int | None
    warnings: list[str]
