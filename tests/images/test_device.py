"""What `device=` does without a GPU. PyTorch's `meta` device stands for one."""

import numpy as np
import pytest
import torch

import mldpfs
from mldpfs.errors import BadData, InvalidArgument, RejectedRows
from mldpfs.images.decode import is_complete_jpeg, open_image
from mldpfs.loaders.torch import StreamingDataLoader, StreamingDataset
from tests.images.test_transform import apply_transform, encode_image, make_picture

JPEG = encode_image(make_picture())


def publish_rows():
    return mldpfs.write({"id": np.arange(20), "name": list(map(str, range(20)))}, "rows")


@pytest.mark.parametrize("worker_count", [0, 2])
def test_state_excludes_the_batch_copied_in_advance(worker_count):
    ref = publish_rows()
    loader = StreamingDataLoader(StreamingDataset(ref, 4), device="meta", num_workers=worker_count)
    batches = iter(loader)
    seen = [next(batches), next(batches)]
    assert all(batch["id"].is_meta for batch in seen)
    resumed = StreamingDataLoader(StreamingDataset(ref, 4), device="meta")
    resumed.load_state_dict(loader.state_dict())
    assert [name for batch in [*seen, *resumed] for name in batch["name"]] == list(map(str, range(20)))
    assert len(list(resumed)) == 5


def test_user_functions_do_not_run_in_advance():
    calls = []

    def nest_batch(batch):
        calls.append(batch)
        return {"inputs": (batch["id"], [batch["id"], "text"])}

    for count, batch in enumerate(
        StreamingDataLoader(StreamingDataset(publish_rows(), 4, transform=nest_batch), device="meta"), 1
    ):
        first, (second, text) = batch["inputs"]
        assert (len(calls), first.is_meta, second.is_meta, text) == (count, True, True, "text")


def test_error_is_raised_at_its_own_batch():
    ref = mldpfs.write({"data": [JPEG, JPEG, JPEG[:-200]]}, "photos")
    batches = iter(StreamingDataLoader(StreamingDataset(ref, 1, transform=mldpfs.Images()), device="meta"))
    assert next(batches)["data"].is_meta and next(batches)["data"].is_meta
    with pytest.raises(BadData, match="row 2"):
        next(batches)


def test_unusable_devices_are_rejected():
    ref, on_gpu = mldpfs.write({"data": [JPEG]}, "photos"), mldpfs.Images(device="cuda:99")
    with pytest.raises(InvalidArgument, match="'cuda:99' is not available"):
        StreamingDataLoader(StreamingDataset(ref), device="cuda:99")
    with pytest.raises(InvalidArgument, match="got 'gpu'"):
        StreamingDataLoader(StreamingDataset(ref), device="gpu")
    with pytest.raises(InvalidArgument, match="device must be"):
        mldpfs.Images(device="mps")
    with pytest.raises(InvalidArgument, match="'cuda:99' is not available"):
        list(StreamingDataset(ref, transform=on_gpu))
    with pytest.raises(InvalidArgument, match="num_workers=0"):
        StreamingDataLoader(StreamingDataset(ref, transform=on_gpu), num_workers=1)
    with pytest.raises(InvalidArgument, match="num_workers=0"):
        list(torch.utils.data.DataLoader(StreamingDataset(ref, transform=on_gpu), None, num_workers=1))
    with pytest.raises(InvalidArgument, match="only as a transform of"):
        list(mldpfs.Stream(ref, transform=on_gpu))


def test_only_complete_jpegs_go_to_the_gpu():
    files = [JPEG, JPEG[:-200], encode_image(make_picture(), "PNG"), encode_image(make_picture().convert("CMYK"))]
    assert [is_complete_jpeg(open_image(file)) for file in files] == [True, False, False, False]


def test_every_rejected_row_is_reported_with_the_others_decoded():
    images = mldpfs.Images(size=16, crop="random")
    with pytest.raises(RejectedRows, match="row 701") as caught:
        apply_transform(images, [JPEG, JPEG[:-200], b"text", JPEG])
    assert list(caught.value.messages) == [1, 2]
    pixels = caught.value.batch["data"]
    assert np.array_equal(pixels[[0, 3]], apply_transform(images, [JPEG] * 2, seeds=[0, 3]))
    assert not pixels[1:3].any()
