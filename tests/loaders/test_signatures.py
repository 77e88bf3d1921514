"""The keywords of the streaming API."""

from dataclasses import fields

import pytest

import mldpfs
from mldpfs.loaders.tensorflow import make_dataset
from mldpfs.loaders.torch import MapDataset, StreamingDataLoader, StreamingDataset
from mldpfs.stream.config.options import RowKeywords, RowOptions, StreamKeywords, StreamOptions
from mldpfs.versions.settings import Settings


@pytest.mark.parametrize(
    ("function", "keyword", "expected"),
    [
        (mldpfs.Stream, "batchsize", "batch_size"),
        (mldpfs.Stream, "cache_directory", "cache_dir"),
        (StreamingDataset, "transforms", "transform"),
        (MapDataset, "column", "columns"),
        (StreamingDataLoader, "workers", "num_workers"),
        (make_dataset, "labels", "label"),
    ],
)
def test_unknown_keyword_suggests_nearest(function, keyword, expected):
    with pytest.raises(TypeError, match=rf"{function.__name__}\(\).*'{keyword}'. Did you mean '{expected}'"):
        function("rows", **{keyword: 1})


def test_keyword_without_near_match_lists_accepted_names():
    with pytest.raises(TypeError, match="'shuffle'.*accepts.*fill_null"):
        MapDataset("rows", shuffle=True)


@pytest.mark.parametrize(("keywords", "options"), [(RowKeywords, RowOptions), (StreamKeywords, StreamOptions)])
def test_typed_keywords_match_validated_options(keywords, options):
    names = {field.name for field in (*fields(options), *fields(Settings))}
    assert keywords.__optional_keys__ == names - {"batch_size", "shuffle", "seed", "drop_last"}
