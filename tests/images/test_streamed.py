"""The image transform inside a stream."""

import numpy as np
import pytest

import mldpfs
from mldpfs.errors import BadData
from tests.images.test_transform import encode_image, make_picture

AUGMENT = mldpfs.Images(size=16, crop="random", flip=True)


def publish_photos(files):
    table = {"path": [f"{number}.jpg" for number in range(len(files))], "data": files}
    return mldpfs.write(table, "photos", block_size=10_000)


def collect_pixels(batches):
    return {path: image.tobytes() for batch in batches for path, image in zip(batch["path"], batch["data"])}


def test_pixels_repeat_after_resume_and_differ_between_epochs():
    ref = publish_photos([encode_image(make_picture(60, 40, seed)) for seed in range(24)])
    whole = mldpfs.Stream(ref, 6, shuffle=True, transform=AUGMENT)
    first, second = collect_pixels(whole), collect_pixels(whole)
    assert len(first) == 24
    assert all(first[path] != second[path] for path in first)

    stopped = mldpfs.Stream(ref, 6, shuffle=True, transform=AUGMENT)
    batches = iter(stopped)
    seen = collect_pixels([next(batches), next(batches)])
    for rank in range(2):
        resumed = mldpfs.Stream(ref, 3, shuffle=True, transform=AUGMENT, rank=rank, world_size=2)
        resumed.load_state_dict(stopped.state_dict())
        seen |= collect_pixels(resumed)
    assert seen == first


def test_corrupt_file_is_reported_by_row_index_and_can_be_filtered():
    files = [encode_image(make_picture(60, 40))] * 20
    files[13] = files[13][:-200]
    ref = publish_photos(files)
    with pytest.raises(BadData, match=r"row 13 \('13.jpg'\)"):
        list(mldpfs.Stream(ref, 4, shuffle=True, transform=AUGMENT, where="path != '2.jpg'"))
    rest = mldpfs.Stream(ref, 4, shuffle=True, transform=AUGMENT, where="path != '13.jpg'")
    assert np.concatenate([batch["data"] for batch in rest]).shape == (19, 16, 16, 3)


def test_hugging_face_image_structs_are_decoded():
    files = [encode_image(make_picture(60, 40, seed)) for seed in range(4)]
    ref = mldpfs.write({"data": [{"bytes": file, "path": None} for file in files]}, "structs")
    [structs], [plain] = (mldpfs.Stream(source, 4, transform=AUGMENT) for source in (ref, publish_photos(files)))
    assert (structs["data"] == plain["data"]).all()
