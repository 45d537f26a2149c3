"""A type whose objects are the rows of a table. Its fields are the columns, declared only once."""

import typing
from collections.abc import Callable, Sequence
from operator import itemgetter
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import msgspec
from msgspec.structs import astuple
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    LargeBinary,
    SmallInteger,
    Table,
    bindparam,
    select,
)

from rollq.core.packing import pack
from rollq.worker.store.db.statements import BUFFER, ZERO, Lookup, Query
from rollq.worker.store.model import schema

T = TypeVar("T")
R = TypeVar("R", bound="Row")
Values = Sequence[Any]

Small = Annotated[int, SmallInteger]
Packed = Annotated[T, LargeBinary]
"""Stored as msgpack. Any other value that no column can hold is stored as JSON."""

_PLAIN = {int: BigInteger, float: Double, bool: Boolean, str: schema.TEXT, bytes: LargeBinary}


class Row(msgspec.Struct):
    """Its first fields are the primary key, less the ledger's id."""

    table: ClassVar[Table]
    c: ClassVar[Any]
    every: ClassVar[Query]
    own: ClassVar[Query]
    """A ledger's rows."""
    by_key: ClassVar[Lookup]
    column_names: ClassVar[list[str]]
    key_names: ClassVar[tuple[str, ...]]
    key_of: ClassVar[Callable[[Values], Any]]
    _codecs: ClassVar[list[tuple[int, Callable[[Any], Any], Callable[[Any], Any]]]]

    @classmethod
    def read(cls, row: Values) -> Self:
        values = list(row)
        for index, decode, _ in cls._codecs:
            values[index] = decode(values[index])
        return cls(*values)

    def write(self) -> tuple[Any, ...]:
        values = list(astuple(self))
        for index, _, encode in self._codecs:
            values[index] = encode(values[index])
        return tuple(values)


def _column(name: str, hint: Any) -> Column[Any] | None:
    """None if it takes a codec."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (UnionType, typing.Union) and (column := _column(name, parts[0])) is not None:
        column.nullable = NoneType in parts
        return column
    kind = SmallInteger if hint == Small else _PLAIN.get(str if origin is Literal else hint)
    return None if kind is None else schema.columns(kind, name)[0]


def _as_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def table(name: str, key: str, *parts: Any, owners: str = "buffer_id") -> Callable[[type[R]], type[R]]:
    """`parts` are its indexes and constraints, and `owners` the columns that hold the ledger's id."""

    def declare(kind: type[R]) -> type[R]:
        hints, columns, kind._codecs = typing.get_type_hints(kind, include_extras=True), [], []
        for index, field in enumerate(kind.__struct_fields__):
            if (column := _column(field, hint := hints[field])) is None:
                packed = LargeBinary in typing.get_args(hint)
                decoder = (msgspec.msgpack if packed else msgspec.json).Decoder(hint)
                kind._codecs.append((index, decoder.decode, pack if packed else _as_json))
                [column] = schema.columns(LargeBinary if packed else schema.TEXT, field)
            columns.append(column)
        kind.table = schema.table(name, key, *columns, *schema.columns(BigInteger, owners), *parts)
        kind.c, kind.every = kind.table.c, select(*columns)
        kind.column_names, kind.key_names = kind.c.keys(), tuple(key.split())
        kind.own = scoped = kind.every.where(kind.c.buffer_id == BUFFER) if owners else kind.every
        if owners and "buffer_id" not in key:
            # Adding zero keeps the planner from reaching a row through all of the ledger's.
            scoped = kind.every.where(kind.c.buffer_id + ZERO == BUFFER)
        *within, last = (one for one in kind.table.primary_key if one.name != "buffer_id")
        kind.by_key = Lookup(scoped.where(*(one == bindparam(one.name) for one in within)), last)
        kind.key_of = itemgetter(*range(len(within) + 1))
        return kind

    return declare
