"""The TOML file that describes a stage."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PlainValidator, model_validator

from rollq.client.session import name_of
from rollq.core.checks import Checked, FieldName, Id, check_name
from rollq.core.config import BufferConfig, ReaderConfig
from rollq.core.errors import InvalidInput
from rollq.core.limits import DAY, MAX_BATCH_ITEMS


def _buffer(value: object) -> str | BufferConfig:
    if not isinstance(value, dict):
        return check_name(value)
    return BufferConfig(**value)


def _reader(value: object) -> str | ReaderConfig:
    return ReaderConfig(**value) if isinstance(value, dict) else check_name(value, "reader")


def _operator(value: object) -> str | dict[str, Any]:
    if not isinstance(value, str | dict):
        raise ValueError("an operator is a name, or a table with name and args")
    return value


_Buffer = Annotated[str | BufferConfig, PlainValidator(_buffer)]
_Reader = Annotated[str | ReaderConfig, PlainValidator(_reader)]
_Operator = Annotated[str | dict[str, Any], PlainValidator(_operator)]


class StageConfig(Checked):
    name: Id | None = None
    """Names the stage as a consumer of its inputs and as a writer of its output. A reader needs none."""
    inputs: Annotated[list[_Buffer], Field(min_length=1)]
    output: _Buffer | None = None
    reader: _Reader | None = None
    """Instead of an output: the stage reads as this reader, and sets fields on the items where they are."""
    fields: list[FieldName] | None = None
    """With a reader, the only large fields to download."""
    groups: Annotated[int, Field(ge=1, le=MAX_BATCH_ITEMS, strict=True)] = 1
    concurrency: Annotated[int, Field(ge=1, le=1024, strict=True)] | None = None
    """How many batches the operators work on at once. By default 16 if one is async, else 1."""
    lease: Annotated[float, Field(ge=1, le=DAY)] = 60.0
    """Seconds of silence after which the batches of a stage without a name go to the others."""
    operators: list[_Operator] = Field(default_factory=list)
    advantage_fn: _Operator | None = None
    save_input: _Buffer | None = None
    save_input_file: Path | None = None

    @model_validator(mode="after")
    def _refuse_impossible_combinations(self) -> Self:
        if (self.output is None) == (self.reader is None):
            raise ValueError("give either output, to write results there, or reader, to set them in place")
        if self.output and self.name is None:
            raise ValueError("an output needs a name for the stage, under which it keeps its place")
        if self.reader and (self.save_input or self.save_input_file):
            raise ValueError("with a reader the input stays as it is stored, so there is no input to save")
        if self.output and self.fields is not None:
            raise ValueError("fields needs a reader, since an output must get whole experiences")
        if self.save_input and self.save_input_file:
            raise ValueError("give either save_input or save_input_file")
        names = [name_of(buffer) for buffer in (*self.inputs, self.output, self.save_input) if buffer]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"buffer {name!r} appears twice among inputs, output and save_input")
        return self

    @property
    def reader_name(self) -> str | None:
        return self.reader.name if isinstance(self.reader, ReaderConfig) else self.reader

    @property
    def label(self) -> str | None:
        return self.name or self.reader_name

    @classmethod
    def read(cls, path: Path) -> Self:
        """Load a file. A relative `save_input_file` counts from the file's folder."""
        try:
            values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise InvalidInput(f"cannot read {path}: {error}") from None
        if isinstance(saved := values.get("save_input_file"), str):
            values["save_input_file"] = path.parent / Path(saved).expanduser()
        try:
            return cls(**values)
        except InvalidInput as error:
            raise InvalidInput(f"{path}: {error}") from None
