"""A version as a map-style PyTorch dataset, for samplers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset, get_worker_info
from typing_extensions import Unpack

from mldpfs.arrow.to_numpy import split_values
from mldpfs.images.row_origins import RowOrigins
from mldpfs.spec.refs import Ref, RefLike
from mldpfs.stream.config.options import RowKeywords, RowOptions, Transform, check_keywords, split_settings
from mldpfs.stream.random_access import RandomAccessReader
from mldpfs.stream.transforms import TransformChain, is_built_in
from mldpfs.table.query.view import View

from .tensors import enable_pipe_fallback, to_tensors


class MapDataset(Dataset[Any]):
    """Rows by index. A list of indices or a slice gives a whole batch, which is much faster than its single rows.

    A transform's `seeds` and `rng` come from PyTorch's global generator, which a DataLoader seeds in each worker.

    Args:
        ref: The dataset or package to read.
        **options: See `RowKeywords`.

    Raises:
        InvalidArgument: An option is invalid.
        TypeError: A keyword is unknown.
    """

    def __init__(self, ref: RefLike, **options: Unpack[RowKeywords]) -> None:
        check_keywords(MapDataset, options, RowKeywords.__optional_keys__)
        keywords, settings = split_settings(options)
        row_options = RowOptions(**keywords)
        transforms = row_options.transforms
        decoder_count = 1 if transforms and is_built_in(transforms[0]) else 0
        steps: list[Transform] = [to_tensors]
        for step in transforms[decoder_count:]:
            steps += [step, to_tensors] if is_built_in(step) else [step]
        self._decoder, self._transforms = TransformChain(transforms[:decoder_count]), TransformChain(steps)
        self._reader = RandomAccessReader(ref, row_options, settings)
        self._sync_version()

    @property
    def ref(self) -> Ref:
        """The pinned reference."""
        self._sync_version()
        return self._reader.version.ref

    def __len__(self) -> int:
        self._sync_version(warn=True)
        return len(self._reader)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            index = range(len(self))[index]
        if not np.ndim(index):
            return self.__getitems__([index])[0]
        return self._transforms.apply(*self._read_batch(index), single=False)

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        batch, seeds, row_indices = self._read_batch(indices)
        return [
            self._transforms.apply(row, None if seeds is None else seeds[index:], row_indices[index:], single=True)
            for index, row in enumerate(split_values(batch, range(len(indices))))
        ]

    def _read_batch(self, indices: Sequence[int]) -> tuple[Any, NDArray[np.uint64] | None, NDArray[np.int64]]:
        """Return the decoded batch, a seed for each row if a transform needs them, and the rows' stored indices."""
        if get_worker_info():
            enable_pipe_fallback()
        self._sync_version(warn=True)
        batch, row_indices = self._reader.read_batch(indices)
        seeds = None
        if self._decoder.needs_seeds or self._transforms.needs_seeds:
            seeds = torch.empty(len(row_indices), dtype=torch.int64, device="cpu").random_().numpy().view(np.uint64)
        origins = None
        if self._decoder.needs_origins:
            view = View.from_table(self._reader.version.table)
            origins = RowOrigins.from_views([view])._replace(view_identities=[view.identity] * len(row_indices))
        return self._decoder.apply(batch, seeds, row_indices, False, origins), seeds, row_indices

    def _sync_version(self, warn: bool = False) -> None:
        if not get_worker_info():  # a worker must not use the training process's connection to the job
            self._reader.sync_version(warn)
