"""The built-in image transform: encoded images in, one uint8 array out.

An `Images` holds only its options, so it can be pickled, forked and called from several threads at once. Each process
starts its own threads on first use. The codecs are imported when the first `Images` is made.
"""

from __future__ import annotations

import importlib
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mldpfs.errors import InvalidArgument, MissingDependency, RejectedRows
from mldpfs.images import crop as image_crops
from mldpfs.images.cores import count_allotted_cores
from mldpfs.runtime.executor import DaemonExecutor

if TYPE_CHECKING:
    from mldpfs.images.decode import EncodedImage
    from mldpfs.images.row_origins import RowOrigins

# By EXIF orientation: whether the stored image is to be transposed, then mirrored left to right, then top to bottom.
_REFLECTIONS_BY_ORIENTATION = np.array(
    [(0, 0, 0), (0, 0, 0), (0, 1, 0), (0, 1, 1), (0, 0, 1), (1, 0, 0), (1, 1, 0), (1, 1, 1), (1, 0, 1)], dtype=bool
)
_MAX_SIDE = 8192  # of the output
_MIN_THREADED_PIXELS = 3000  # read and written per image; with fewer, passing the GIL costs more than threads gain


class CropPlan(NamedTuple):
    """The images of a batch and the geometry of their crops, which is the same on every device."""

    images: Sequence[EncodedImage]
    sizes: image_crops.Sizes
    boxes: image_crops.Boxes  # in the stored images
    reflections: NDArray[np.bool_]  # a row per image, as in `_REFLECTIONS_BY_ORIENTATION`

    def select(self, indices: list[int]) -> CropPlan:
        """Return the plan of the images at `indices`."""
        images = [self.images[index] for index in indices]
        return CropPlan(images, self.sizes[indices], self.boxes[indices], self.reflections[indices])


@dataclass(frozen=True)
class Images:
    """Decode a column of images, and crop, resize and flip them into one N x H x W x 3 array of RGB bytes.

    Args:
        column: the binary column that holds the files.
        size: the side of the output, or its (height, width).
        crop: "center" keeps the largest central part of the output's shape, "random" is a random resized crop, and
            None stretches the whole image.
        flip: mirror half of the images left to right.
        scale: the range of a random crop's fraction of the area.
        ratio: the range of a random crop's width over its height.
        center_fraction: the fraction of each side that a central crop keeps; 0.875 is "resize to 256, crop to 224".
        channels_first: return N x 3 x H x W.
        exif_orientation: rotate photographs upright as their EXIF or XMP metadata says.
        max_pixels: reject, before decoding it, an image with more pixels.
        threads: how many images to work on at once; by default, this process's fraction of the machine's cores.
        cache_decoded: keep each image's decoded pixels in the local cache, so that later epochs only crop and resize.
        device: "cuda" or "cuda:N" decodes and resizes on that GPU, in a PyTorch `StreamingDataset`.

    Raises:
        InvalidArgument: An option is out of range.
        MissingDependency: The `images` extra is not installed.
    """

    column: str = "data"
    size: int | tuple[int, int] = 224
    crop: Literal["center", "random"] | None = "center"
    flip: bool = False
    _: KW_ONLY
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    center_fraction: float = 1.0
    channels_first: bool = False
    exif_orientation: bool = True
    max_pixels: int = 80_000_000
    threads: int | None = None
    cache_decoded: bool = False
    device: str | None = None

    def __post_init__(self) -> None:
        rules = {
            "column": (isinstance(self.column, str), "a column's name"),
            "size": (
                np.shape(self.size) in ((), (2,))
                and all(_is_positive_integer(side, _MAX_SIDE) for side in np.ravel(self.size)),
                f"an integer from 1 to {_MAX_SIDE}, or two as (height, width)",
            ),
            "crop": (self.crop in ("center", "random", None), "'center', 'random' or None"),
            "flip": (self.flip in (True, False), "True or False"),
            "scale": (_is_range(self.scale) and self.scale[1] <= 1, "(low, high) with 0 < low <= high <= 1"),
            "ratio": (_is_range(self.ratio), "(low, high) with 0 < low <= high"),
            "center_fraction": (0 < self.center_fraction <= 1, "above 0 and at most 1"),
            "max_pixels": (_is_positive_integer(self.max_pixels), "a positive integer"),
            "threads": (self.threads is None or _is_positive_integer(self.threads), "a positive integer or None"),
            "device": (
                self.device is None or bool(re.fullmatch(r"cuda(:\d+)?", str(self.device))),
                "'cuda', 'cuda:N' or None",
            ),
            "cache_decoded": (
                self.cache_decoded in ((True, False) if self.device is None else (False,)),
                "True or False, and False if device is set",
            ),
        }
        for name, (is_valid, rule) in rules.items():
            if not is_valid:
                raise InvalidArgument(f"Images: {name} must be {rule}, got {getattr(self, name)!r}")
        try:
            importlib.import_module("mldpfs.images.resize")
        except ImportError as error:
            raise MissingDependency(
                f"Images needs the 'images' extra ({error}): run pip install '.[images]' in a clone of mldpfs"
            ) from error

    @property
    def view_columns(self) -> tuple[str, ...]:
        """The columns whose cells the stream may pass as views, without copying them."""
        return (self.column,)

    def __call__(
        self,
        batch: Mapping[str, Any],
        *,
        seeds: NDArray[np.uint64],
        rows: NDArray[Any],
        origins: RowOrigins | None = None,
    ) -> dict[str, Any]:
        """Replace the column by pixels. A row's seed alone decides its crop and flip; `rows` serve error messages.

        A loader passes `origins`, without which `cache_decoded` stores nothing.
        """
        if self.column not in batch:
            raise InvalidArgument(
                f"Images: the batch has no column {self.column!r}; set column= to one of {list(batch)}"
            )
        cells = batch[self.column]
        if np.ndim(seeds) == 0:  # a single row
            cell = cells["bytes"] if isinstance(cells, Mapping) and "bytes" in cells else cells
            as_batch = {name: [value] for name, value in {**batch, self.column: cell}.items()}
            decoded = self(as_batch, seeds=np.reshape(seeds, 1), rows=np.reshape(rows, 1), origins=origins)
            return {**batch, self.column: decoded[self.column][0]}
        if isinstance(cells, Mapping) and "bytes" in cells:  # as Hugging Face stores images
            cells = cells["bytes"]
        if not len(cells) == len(seeds) == len(rows):
            raise InvalidArgument(f"Images: got {len(cells)} images, {len(seeds)} seeds and {len(rows)} row indices")

        images, failures = self._open_images(cells)
        sizes = np.array([(image.width, image.height) for image in images], np.int64).reshape(-1, 2)
        orientations = [image.read_orientation() if self.exif_orientation else 1 for image in images]
        boxes, reflections = self._plan_crops(
            sizes, _REFLECTIONS_BY_ORIENTATION[orientations], np.asarray(seeds, np.uint64)
        )
        pixels, render_failures = self._render_batch(CropPlan(images, sizes, boxes, reflections), origins)
        decoded = {**batch, self.column: pixels}
        if failures := failures | render_failures:
            messages = {
                index: f"Cannot decode the image in row {rows[index]}"
                + (f" ({batch['path'][index]!r})" if "path" in batch else "")
                + f", column {self.column!r}: {error}. Replace the file, or exclude the row with `where=`"
                for index, error in sorted(failures.items())
            }
            raise RejectedRows(messages, decoded) from failures[min(failures)]
        return decoded

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """The shape of one image of the output."""
        height, width = self._output_size
        return (3, height, width) if self.channels_first else (height, width, 3)

    @property
    def _output_size(self) -> list[int]:
        size: list[int] = np.broadcast_to(self.size, 2).tolist()
        return size

    def _render_batch(self, plan: CropPlan, origins: RowOrigins | None) -> tuple[Any, dict[int, ValueError]]:
        """Return the pixels of `plan`, and the error of each image that is corrupt. A loader overrides this."""
        if self.device is not None:
            raise InvalidArgument(
                f"Images(device={self.device!r}) works only as a transform of mldpfs.loaders.torch.StreamingDataset: "
                "use that, or omit device"
            )
        return self._render_on_cpu(plan, origins)

    def _render_on_cpu(
        self, plan: CropPlan, origins: RowOrigins | None
    ) -> tuple[NDArray[np.uint8], dict[int, ValueError]]:
        """Return the pixels of `plan` as an array, and the error of each image that is corrupt, by its index."""
        from mldpfs.images import resize as image_resize
        from mldpfs.images.pixel_cache import CachedImage

        images: Sequence[EncodedImage | CachedImage] = plan.images
        if self.cache_decoded:
            min_shrinks = self._compute_min_shrinks(plan)
            images = [CachedImage(image, min_shrinks[index], origins, index) for index, image in enumerate(plan.images)]
        boxes, reflections = plan.boxes.tolist(), plan.reflections.tolist()
        pixels = np.empty((len(images), *self.image_shape), np.uint8)
        outputs = pixels.transpose(0, 2, 3, 1) if self.channels_first else pixels
        failures: dict[int, ValueError] = {}

        def render_images(indices: Iterator[int]) -> None:
            for index in indices:
                try:
                    image_resize.render_crop(images[index], boxes[index], reflections[index], outputs[index])
                except ValueError as error:
                    failures[index] = error
                    pixels[index] = 0

        image_resize.disable_opencv_threads()
        is_tiny = plan.sizes.prod(axis=1).sum() + pixels.size // 3 < len(images) * _MIN_THREADED_PIXELS
        _run_on_threads(render_images, len(images), self.threads or (1 if is_tiny else count_allotted_cores()))
        return pixels, failures

    def _open_images(self, cells: Sequence[Any]) -> tuple[list[EncodedImage], dict[int, ValueError]]:
        """Read each cell's header. Return the images, with a blank one for each rejected cell, and those errors."""
        from mldpfs.images import decode as image_codecs

        images, failures = [], {}
        for index, cell in enumerate(cells):
            try:
                if not isinstance(cell, (bytes, memoryview)):
                    raise ValueError("it is null" if cell is None else f"it is {type(cell).__name__}, not bytes")
                image = image_codecs.open_image(cell)
                if not 0 < image.width * image.height <= self.max_pixels:
                    raise ValueError(f"it is {image.width} x {image.height}, and max_pixels is {self.max_pixels:,}")
            except ValueError as error:
                image, failures[index] = image_codecs.BlankImage(b"", 1, 1), error
            images.append(image)
        return images, failures

    def _compute_min_shrinks(self, plan: CropPlan) -> list[float]:
        """Return, for each image, a lower bound of the factor by which any seed's crop is reduced."""
        if self.crop == "random":
            min_sides = np.sqrt(plan.sizes.prod(axis=1) * self.scale[0] * min(self.ratio[0], 1 / self.ratio[1]))
            shrinks = np.minimum(min_sides, plan.sizes.min(axis=1)) / max(self._output_size)
        else:
            upright_extents = np.where(plan.reflections[:, :1], plan.boxes[:, [3, 2]], plan.boxes[:, 2:])
            shrinks = (upright_extents / self._output_size[::-1]).min(axis=1)
        min_shrinks: list[float] = shrinks.tolist()
        return min_shrinks

    def _plan_crops(
        self, sizes: image_crops.Sizes, reflections: NDArray[np.bool_], seeds: NDArray[np.uint64]
    ) -> tuple[image_crops.Boxes, NDArray[np.bool_]]:
        """Choose each crop in the upright image. Return its box in the stored image, and the reflections to apply."""
        transposed = reflections[:, :1]
        upright = np.where(transposed, sizes[:, ::-1], sizes)
        if self.crop == "random":
            boxes = image_crops.sample_random_boxes(upright, seeds, self.scale, self.ratio)
        elif self.crop == "center":
            height, width = self._output_size
            boxes = image_crops.make_center_boxes(upright, (width / height, width / height), self.center_fraction)
        else:
            boxes = image_crops.make_full_boxes(upright)
        boxes[:, :2] = np.where(reflections[:, 1:], upright - boxes[:, :2] - boxes[:, 2:], boxes[:, :2])
        boxes = np.where(transposed, boxes[:, [1, 0, 3, 2]], boxes)
        if self.flip:
            reflections[:, 1] ^= image_crops.sample_flips(seeds)
        return boxes, reflections


def _run_on_threads(work: Callable[[Iterator[int]], None], count: int, threads: int) -> None:
    """Run `work` on this thread and on pool threads, which all consume one iterator of `count` indices."""
    indices = iter(range(count))
    futures = [_get_thread_pool(os.getpid(), threads - 1).submit(work, indices) for _ in range(min(threads, count) - 1)]
    work(indices)
    for future in futures:
        if not future.cancel():  # one that is still queued behind another caller's batch has nothing left to do
            future.result()


@cache
def _get_thread_pool(pid: int, threads: int) -> DaemonExecutor:
    """Return the pool of process `pid`: a forked child inherits its parent's pool, but none of its threads."""
    return DaemonExecutor(threads, thread_name_prefix="mldpfs-images")


def _is_positive_integer(value: object, limit: float = math.inf) -> bool:
    return isinstance(value, Integral) and 1 <= int(value) <= limit


def _is_range(value: tuple[float, float]) -> bool:
    return np.shape(value) == (2,) and 0 < value[0] <= value[1] < math.inf
