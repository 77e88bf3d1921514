"""The JSON response bodies, declared for OpenAPI. Class and field names are public: they appear in /openapi.json."""

from typing import Any

from pydantic import BaseModel, Field


class Card(BaseModel):
    ref: str = Field(description="Pinned: NAME[:PART]@X.Y.Z.")
    name: str
    version: str
    role: str = Field(description="dataset, annotation, split or package.")
    kind: str = Field(description="table or files.")
    rows: int
    size: int = Field(description="Bytes, uncompressed.")
    time: str
    author: str
    description: str
    tags: list[str]
    columns: list[str]


class Match(Card):
    matched: list[str] = Field(description="The fields in which the words were found.")


class Column(BaseModel):
    name: str
    type: str = Field(description="The Arrow type.")
    nullable: bool
    indexed: bool
    personal: bool = Field(description="Whether terms of use mark it as personal data.")


class Detail(Card):
    status: str
    key: str | None
    label: str | None = Field(description="The column that the catalogue page treats as the label.")
    pins: list[str] = Field(description="The versions that a package or a part is built on.")
    where: str | None = Field(description="A package's filter.")
    fields: list[Column]
    terms: dict[str, dict[str, Any]] = Field(description="The terms that apply, by the name that set them.")
    refusal: str | None = Field(description="Why the purpose given may not read the rows, or null.")


class LoaderOptions(BaseModel):
    encode: list[str] = Field(description="The label column, if it is text.")
    fill_null: list[tuple[str, str]] = Field(description="Each column that may contain nulls, and a Python expression.")
    map_columns: list[str] = Field(description="Columns that contain a map, for which TensorFlow has no type.")


class Entry(BaseModel):
    ref: str
    version: str
    status: str = Field(description="published, archived or purged.")
    time: str
    author: str
    message: str
    rows: int
    size: int
    parent: str | None
    tombstone: str | None


class RowPage(BaseModel):
    ref: str
    total: int = Field(description="Rows that match.")
    next: int | None = Field(description="The offset of the next page, if there is one.")
    columns: list[str]
    positions: list[int] = Field(description="The index of each row in the version.")
    rows: list[dict[str, Any]] = Field(description="Bytes are base64. Times, decimals, NaN and infinities are text.")


class Lineage(BaseModel):
    ref: str
    nodes: list[dict[str, Any]] = Field(description="Versions and training runs: `id`, `role` and `side`, at least.")
    edges: list[dict[str, str]] = Field(description="`from`, `to` and `relation`.")


class RowChange(BaseModel):
    count: int
    first: list[Any] = Field(description="Keys, or positions if there is no key.")


class Diff(BaseModel):
    key: str | None
    columns: dict[str, dict[str, Any]] = Field(description="Column types under `added`, `removed` and `changed`.")
    rows: dict[str, RowChange] = Field(description="Rows under `added`, `removed` and `changed`.")


class Profile(BaseModel):
    ref: str
    rows: int
    columns: list[dict[str, Any]] = Field(description="`name`, `rows` read, `nulls`, and a `histogram` or `classes`.")
