"""The implementation of `Dataset.map`: adapts a user's function, and publishes its results as an annotation."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from mldpfs.arrow.arrays import combine_chunks
from mldpfs.arrow.detach import copy_rows
from mldpfs.arrow.to_numpy import check_python_columns, convert_array, convert_to_python, unnest_ragged
from mldpfs.arrow.types import is_bytes, is_text
from mldpfs.catalog.annotations import select_upsert_base
from mldpfs.catalog.batch_map import ROW_INDEX_COLUMN, BlockMapper, commit_results
from mldpfs.catalog.map_inputs import list_dependencies
from mldpfs.catalog.members import MADE_ON_KEY, RECIPE_KEY, Member, open_dataset_of_part
from mldpfs.errors import BadData, InvalidArgument
from mldpfs.formats.python.data import convert_to_tables, unify_tables
from mldpfs.spec.refs import Ref
from mldpfs.table.query.view import View
from mldpfs.versions.access.resolved_version import ResolvedVersion
from mldpfs.versions.commit.publisher import Publisher


@dataclass(frozen=True)
class _FunctionAdapter:
    """Adapts a user's function to take and return Arrow tables."""

    function: Callable[[Any], Any]
    arrow: bool
    fill_null: Mapping[str, Any]
    as_python: tuple[str, ...]

    def __call__(self, rows: pa.Table) -> pa.Table:
        result = self.function(
            rows if self.arrow else {name: self._convert_column(rows, name) for name in rows.column_names}
        )
        if isinstance(result, Mapping):
            result = {name: _convert_tensors(values) for name, values in result.items()}
        elif result is None or hasattr(result, "dtype"):
            raise BadData(f"`function` must name its results, as in {{'score': ...}}, got a {type(result).__name__}")
        # Arrow wraps NumPy's memory, which the function may overwrite in its next call.
        return copy_rows(pa.concat_tables(convert_to_tables(result)[1]))

    def _convert_column(self, rows: pa.Table, name: str) -> Any:
        """Return the column `name` as a stream would yield it."""
        column = rows[name]
        if name in self.as_python:
            return convert_to_python(column, self.fill_null.get(name))
        if column.num_chunks > 1 and (is_text(column.type) or is_bytes(column.type)):  # only over 2 GiB
            column = column.cast(pa.large_string() if is_text(column.type) else pa.large_binary())
        values = unnest_ragged(convert_array(combine_chunks(column), name, self.fill_null.get(name)))
        return values.copy() if isinstance(values, np.ndarray) else values  # the function may change it in place


def _convert_tensors(values: Any) -> Any:
    """Return `values` with PyTorch and TensorFlow tensors converted to NumPy arrays."""
    if isinstance(values, list) and values and hasattr(values[0], "numpy"):
        return [_convert_tensors(value) for value in values]
    if hasattr(values, "detach"):
        values = values.detach().cpu()
    return values.numpy() if hasattr(values, "numpy") else values


def create_block_mapper(
    view: View,
    function: Callable[[Any], Any],
    batch_size: int = 256,
    arrow: bool = False,
    fill_null: Mapping[str, Any] | None = None,
    as_python: Sequence[str] | None = None,
) -> BlockMapper:
    """Return a mapper that calls `function` on batches of `view`. The parameters are those of `Dataset.map`."""
    python_columns = check_python_columns(as_python, view.columns)
    return BlockMapper(view, _FunctionAdapter(function, arrow, fill_null or {}, python_columns), batch_size)


def _open_target_dataset(publisher: Publisher, source: ResolvedVersion, upsert: bool) -> Member:
    """Return the dataset version that results for the rows of `source` will be aligned with."""
    manifest, target = source.table.manifest, publisher.ref
    origin = manifest.meta.get(MADE_ON_KEY) or manifest.meta.get(RECIPE_KEY, {}).get("dataset")
    dataset = open_dataset_of_part(target, publisher.settings, f"{source.ref.store}/{origin}" if origin else source.ref)
    if manifest.key is None and manifest.row_count != dataset.table.manifest.row_count:
        raise InvalidArgument(f"{source.ref} has no key to find its rows by: map {dataset.ref} with where= instead")
    return select_upsert_base(publisher, dataset) if upsert and manifest.key is not None else dataset


def publish_map_results(
    publisher: Publisher,
    source: ResolvedVersion,
    results: Iterable[pa.Table],
    upsert: bool = False,
    input_columns: Sequence[str] | None = None,
    function_description: str | None = None,
) -> Ref:
    """Publish the results that a BlockMapper computed from `input_columns` of `source` (by default, all columns)."""
    dataset = _open_target_dataset(publisher, source, upsert)

    def iter_permitted_results() -> Iterable[pa.Table]:
        for rows in results:
            source.check_access()
            yield rows

    schema, tables = unify_tables(iter_permitted_results())
    if not schema.names:
        raise InvalidArgument(f"no row of {source.ref} was selected, so there is nothing to publish")
    result_columns = [name for name in schema.names if name not in (ROW_INDEX_COLUMN, source.table.manifest.key)]
    inputs = input_columns or source.table.manifest.schema.names
    dependencies = list_dependencies(Member(source.ref, source.table), inputs, result_columns, publisher.ref)
    return commit_results(
        publisher,
        dataset,
        schema,
        tables,
        upsert,
        dependencies=dependencies,
        inputs=[source.ref],
        function=function_description,
    )
