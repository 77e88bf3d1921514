"""COCO annotation files, read as one row for each image."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mldpfs.arrow.arrays import combine_chunks, to_numpy
from mldpfs.arrow.external_sort import ExternalSorter
from mldpfs.arrow.spill import SpillQueue
from mldpfs.errors import BadData
from mldpfs.formats.input_file import InputFile
from mldpfs.formats.json.arrays import JsonPath
from mldpfs.formats.json.stream_parser import JsonStreamParser
from mldpfs.formats.json.type_inference import JsonTypedReader

_FIRST_KEY = re.compile(rb'(?:\xef\xbb\xbf)?\s*\{\s*"(?:info|images|licenses|annotations|categories|type)"')
_JSONL_ROW_BOUNDARY = re.compile(rb"\}[ \t]*\r?\n\{")
_ANNOTATION_PATH: JsonPath = ("annotations", None)
_IMAGE_INDEX_COLUMN = "\0image"
_CHUNK_ITEMS = 2048
_SORT_BUFFER_BYTES = 32 << 20
_JSONL_REMEDY = 'pass `format="jsonl"` if the file contains rows'


def is_coco_prefix(prefix: bytes) -> bool:
    """Return whether a JSON file that starts with `prefix` is a COCO document, as opposed to rows."""
    return bool(_FIRST_KEY.match(prefix)) and not _JSONL_ROW_BOUNDARY.search(prefix)


class CocoReader(JsonTypedReader):
    """Reads COCO files. The images are held in memory; the annotations are spilled to disk and sorted by image."""

    has_partition_columns = False
    preserves_objects = False  # annotations are records with optional fields, which stream as tensors

    def parse_file(self, source: InputFile) -> Iterator[pa.Table]:
        image_tables, annotations, other_sections = self._load_sections(source)
        if self.needs_reparse:
            annotations.close()
            image_tables, annotations, other_sections = self._load_sections(source)
        self.metadata = self.metadata or {"coco": json.dumps(other_sections)}
        category_names = self._get_category_names(source, other_sections.get("categories") or [])
        added_fields = {"image_id": None, "category": ""} if category_names else {"image_id": None}
        self.record_values(source, [{"annotations": [added_fields]}])
        images = pa.concat_tables(self._cast_to_inferred_type(table, ()) for table in image_tables).combine_chunks()
        yield from self._join_annotations(source, images, annotations, category_names)

    def find_line_number(self, source: InputFile, row_index: int) -> int | None:
        return self._find_item_line(source, "images", row_index)

    def _find_item_line(self, source: InputFile, section: str, item_index: int) -> int | None:
        """Read `source` again, and return the line on which an item of the array `section` starts."""
        with source.wrap_parse_errors(), source.open_utf8(self.options.encoding) as file:
            parser = JsonStreamParser(source, file.read)
            for key in parser.iter_keys():
                if parser.peek() != "[":
                    if key == section:
                        return parser.line_number
                    parser.read_value()
                    continue
                for index, (line_number, _) in enumerate(parser.iter_items()):
                    if key == section and index == item_index:
                        return line_number
        return None

    def _make_item_error(self, source: InputFile, section: str, item_index: int, cause: str) -> BadData:
        line_number = self._find_item_line(source, section, item_index)
        location = f"{section}[{item_index}]"
        return source.make_parse_error(f"line {line_number:,}, {location}" if line_number else location, cause)

    def _load_sections(self, source: InputFile) -> tuple[list[pa.Table], SpillQueue, dict[str, Any]]:
        """Return the images, the annotations, and the other top-level values."""
        image_tables: list[pa.Table] = []
        annotations, other_sections = SpillQueue(), {}
        with source.wrap_parse_errors(), source.open_utf8(self.options.encoding) as file:
            parser = JsonStreamParser(source, file.read)
            for key in parser.iter_keys():
                if key == "images":
                    image_tables += self._read_items(source, parser, _normalize_image, ())
                elif key == "annotations":
                    for table in self._read_items(source, parser, _normalize_annotation, _ANNOTATION_PATH):
                        annotations.add(table)
                else:
                    other_sections[key] = parser.read_value()
            if parser.peek():
                raise parser.make_error(f"text follows the COCO document: {_JSONL_REMEDY}")
        if not image_tables:
            raise source.make_parse_error("", f'a COCO file must list its "images": {_JSONL_REMEDY}')
        return image_tables, annotations, other_sections

    def _read_items(
        self,
        source: InputFile,
        parser: JsonStreamParser,
        normalize: Callable[[JsonStreamParser, Any], dict[str, Any]],
        path: JsonPath,
    ) -> Iterator[pa.Table]:
        """Yield the normalized items of the next array as tables."""
        items = ((line_number, normalize(parser, item)) for line_number, item in parser.iter_items())
        while chunk := list(islice(items, _CHUNK_ITEMS)):
            yield pa.Table.from_struct_array(self.convert_objects(source, chunk, path))

    def _cast_to_inferred_type(self, table: pa.Table, path: JsonPath) -> pa.Table:
        return pa.Table.from_struct_array(table.to_struct_array().cast(self.infer_type(path)))

    def _get_category_names(self, source: InputFile, categories: Any) -> dict[Any, str | None]:
        """Return the name of each category id."""
        names: dict[Any, str | None] = {}
        for index, category in enumerate(categories if isinstance(categories, list) else [None]):
            if not (isinstance(category, dict) and _is_id(category.get("id"))):
                cause = "the categories must be a list of objects, each with a number or text as its id"
                raise self._make_item_error(source, "categories", index, cause)
            name = None if category.get("name") is None else str(category["name"])
            if names.setdefault(category["id"], name) != name:
                cause = f"the id {category['id']!r} has two names: give each its own id"
                raise self._make_item_error(source, "categories", index, cause)
        return names

    def _join_annotations(
        self, source: InputFile, images: pa.Table, annotations: SpillQueue, category_names: dict[Any, Any]
    ) -> Iterator[pa.Table]:
        """Yield `images` with the list of each one's annotations."""
        sorted_tables, annotation_counts = self._sort_annotations(source, images, annotations, category_names)
        # `Schema.empty_table` fails on a nested extension type.
        pending = pa.Table.from_struct_array(pa.nulls(0, self.infer_type(_ANNOTATION_PATH)))
        column_index = images.column_names.index("annotations")
        for start in range(0, len(images), _CHUNK_ITEMS):
            offsets = np.cumsum([0, *annotation_counts[start : start + _CHUNK_ITEMS]], dtype=np.int32)
            while len(pending) < offsets[-1]:
                pending = pa.concat_tables([pending, next(sorted_tables)])
            items = pa.StructArray.from_arrays(
                map(combine_chunks, pending[: offsets[-1]].columns), fields=pending.schema
            )
            pending = pending[offsets[-1] :]
            lists = pa.ListArray.from_arrays(offsets, items)
            yield images.slice(start, _CHUNK_ITEMS).set_column(column_index, "annotations", lists)

    def _sort_annotations(
        self, source: InputFile, images: pa.Table, annotations: SpillQueue, category_names: dict[Any, Any]
    ) -> tuple[Iterator[pa.Table], np.ndarray]:
        """Return the annotations in the order of `images`, and the count for each image."""
        image_ids = combine_chunks(images["image_id"]).cast(pa.string())
        is_duplicate = to_numpy(pc.index_in(image_ids, image_ids)) != np.arange(len(image_ids))
        if is_duplicate.any():
            index = int(is_duplicate.argmax())
            cause = f"two images have the same id, {images['image_id'][index].as_py()!r}"
            raise self._make_item_error(source, "images", index, cause)
        sorter, annotation_counts = (
            ExternalSorter([_IMAGE_INDEX_COLUMN], _SORT_BUFFER_BYTES),
            np.zeros(len(images), np.int64),
        )
        for table in annotations.drain():
            table = self._cast_to_inferred_type(table, _ANNOTATION_PATH)
            image_indices = pc.index_in(table["image_id"].cast(pa.string()), image_ids)
            if image_indices.null_count:
                index = pc.index(image_indices.is_null(), True).as_py()
                cause = f"the image {table['image_id'][index].as_py()!r} is annotated, but not listed"
                raise self._make_item_error(source, "annotations", int(annotation_counts.sum()) + index, cause)
            np.add.at(annotation_counts, to_numpy(image_indices), 1)
            if category_names and "category_id" in table.column_names:
                names = pa.array(map(category_names.get, table["category_id"].to_pylist()), pa.string())
                names = pc.coalesce(table["category"].cast(pa.string()), names)
                table = table.set_column(table.column_names.index("category"), "category", names)
            sorter.add(table.append_column(_IMAGE_INDEX_COLUMN, image_indices))
        return (table.drop_columns(_IMAGE_INDEX_COLUMN) for table in sorter.iter_sorted()), annotation_counts


def _is_id(value: Any) -> bool:
    return isinstance(value, int | float | str)


def _normalize_image(parser: JsonStreamParser, image: Any) -> dict[str, Any]:
    """Validate `image`, and rename `file_name` to `path` and `id` to `image_id`."""
    if not (isinstance(image, dict) and _is_id(image.get("id")) and isinstance(image.get("file_name"), str)):
        raise parser.make_error("each image needs an id and a file_name")
    if reserved_keys := image.keys() & {"image_id", "annotations"}:
        raise parser.make_error(f"an image cannot have the key {reserved_keys.pop()!r}")
    if "path" in image:
        image["source_path"] = image.pop("path")
    return {"path": image.pop("file_name"), "image_id": image.pop("id"), **image}


def _normalize_annotation(parser: JsonStreamParser, annotation: Any) -> dict[str, Any]:
    """Validate `annotation`, and give each mask encoding its own field: polygons, counts or compressed counts."""
    if not isinstance(annotation, dict) or not _is_id(annotation.get("image_id")):
        raise parser.make_error("each annotation needs an image_id")
    if isinstance(annotation.get("category_id"), list | dict):
        raise parser.make_error(f"a category_id must be a number or text, got {annotation['category_id']!r:.40}")
    mask = annotation.get("segmentation")
    if isinstance(mask, list):
        annotation["segmentation"] = {"polygons": mask}
    elif isinstance(mask, dict) and isinstance(mask.get("counts"), str):
        mask["compressed_counts"] = mask.pop("counts")
    return annotation
