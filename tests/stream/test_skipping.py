"""`on_error="skip"` and `skip_steps`."""

import io

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

import mldpfs
from tests.support.rows import flatten_lists, list_batch_ids, write_numbered_rows

SKIP = {"on_error": "skip", "max_error_rate": 1}
quick = settings(max_examples=25, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))


def make_rejecting_transform(bad_ids):
    def reject_rows(batch):
        ids = np.atleast_1d(batch["id"]).tolist()
        if messages := {index: f"id {id} is bad" for index, id in enumerate(ids) if id in bad_ids}:
            raise mldpfs.RejectedRows(messages)
        return batch

    return reject_rows


def encode_image(value):
    file = io.BytesIO()
    Image.new("RGB", (8, 8), (value,) * 3).save(file, "PNG")
    return file.getvalue()


def test_skips_move_no_other_row_and_keep_steps_equal():
    ref = write_numbered_rows(60)

    @quick
    @given(st.sets(st.integers(0, 59), max_size=30), st.integers(1, 3), st.integers(1, 4))
    def check(bad_ids, world_size, batch_size):
        recorded = []
        for rank in range(world_size):
            options = {"shuffle": True, "rank": rank, "world_size": world_size}
            complete = list_batch_ids(mldpfs.Stream(ref, batch_size, **options))
            expected = [[id for id in ids if id not in bad_ids] for ids in complete]
            stream = mldpfs.Stream(ref, batch_size, transform=make_rejecting_transform(bad_ids), **options, **SKIP)
            for ids, expected_ids in zip(list_batch_ids(stream), expected, strict=True):
                assert ids == expected_ids if expected_ids else len(ids) == 1 and ids[0] not in bad_ids
            assert stream.stats()["repeated_rows"] == expected.count([])
            assert stream.stats()["skipped_rows"] == len(stream.get_skipped_rows())
            recorded += [(row["ref"], row["row_index"], row["message"]) for row in stream.get_skipped_rows()]
        assert sorted(recorded) == [(ref, id, f"id {id} is bad") for id in sorted(bad_ids)]

    check()


def test_skip_is_turned_on_at_resume_with_two_decoders(caplog):
    left, right = ([encode_image(row + offset) for row in range(20)] for offset in (0, 100))
    left[9], right[9], right[10], left[11] = b"text", b"text", right[10][:45], None
    ref = mldpfs.write({"id": range(20), "left": left, "right": right}, "pairs")
    decoders = [mldpfs.Images("left", 4), mldpfs.Images("right", 4)]
    stream = mldpfs.Stream(ref, 4, transform=decoders)
    with pytest.raises(mldpfs.BadData, match="row 9"):
        list(stream)
    resumed = mldpfs.Stream(ref, 4, transform=decoders, on_error="skip", max_error_rate=0.15)
    resumed.load_state_dict(stream.state_dict())
    batches = list(resumed)
    assert list_batch_ids(batches) == [[8], [12, 13, 14, 15], [16, 17, 18, 19]]
    for batch in batches:
        assert batch["left"][:, 0, 0, 0].tolist() == batch["id"].tolist() == (batch["right"][:, 0, 0, 0] - 100).tolist()
    assert sorted(row["row_index"] for row in resumed.get_skipped_rows()) == [9, 10, 11]
    assert f"Skipped row 10 of {ref}" in caplog.text


def test_rejection_after_in_place_change_applies_the_change_once_with_equal_seeds():
    def modify_in_place(batch, seeds):
        batch["x"] += 1
        return batch | {"seed": seeds}

    ref = write_numbered_rows(8)
    [complete] = mldpfs.Stream(ref, 8, transform=modify_in_place)
    transforms = [modify_in_place, make_rejecting_transform({0}), make_rejecting_transform({5})]
    [batch] = mldpfs.Stream(ref, 8, transform=transforms, **SKIP)
    np.testing.assert_equal(batch, {name: np.delete(values, [0, 5], 0) for name, values in complete.items()})


def test_records_name_the_source_and_the_stored_row():
    refs = write_numbered_rows(30, "first"), write_numbered_rows(30, "second", start=100)
    transform = make_rejecting_transform({7, 129})
    stream = mldpfs.Stream(mldpfs.Mix(dict.fromkeys(refs, 1), rows=120), 5, where="id > 3", transform=transform, **SKIP)
    list(stream)
    assert {(row["ref"], row["row_index"]) for row in stream.get_skipped_rows()} == {(refs[0], 7), (refs[1], 29)}


def test_single_rejected_row_is_replaced():
    stream = mldpfs.Stream(write_numbered_rows(4), None, transform=make_rejecting_transform({2}), **SKIP)
    assert [row["id"] for row in stream] == [0, 1, 1, 3]


def test_error_rate_counts_distinct_rows_of_the_whole_dataset():
    ref = write_numbered_rows(200)
    stream = mldpfs.Stream(ref, 10, transform=make_rejecting_transform({0, 1}), on_error="skip")
    assert [len(flatten_lists(list_batch_ids(stream))) for _ in range(3)] == [198] * 3
    with pytest.raises(mldpfs.BadData, match="3 of 200 rows.*max_error_rate=0.01.*id 150 is bad"):
        list(mldpfs.Stream(ref, 10, transform=make_rejecting_transform({0, 1, 150}), on_error="skip"))


def test_other_errors_are_not_skipped():
    def reject_missing_row(batch):
        raise mldpfs.RejectedRows({4: "bad"})

    ref = write_numbered_rows(8)
    for transform, error_type, message in [
        (lambda batch: batch["missing"], KeyError, "missing"),
        (reject_missing_row, mldpfs.InvalidArgument, "from 0 to 3"),
        (make_rejecting_transform(range(8)), mldpfs.BadData, "every row of batch 0"),
    ]:
        with pytest.raises(error_type, match=message):
            list(mldpfs.Stream(ref, 4, transform=transform, **SKIP))


def test_skip_steps_equals_reading_them():
    ref = write_numbered_rows(43)

    @quick
    @given(st.integers(0, 5), st.integers(1, 14), st.sampled_from([2, 4, 8]), st.booleans())
    def check(read_count, skip_count, batch_size, drop_last):
        whole = mldpfs.Stream(ref, 8, shuffle=True, drop_last=drop_last)
        expected = [sorted(ids) for _ in range(5) for ids in list_batch_ids(whole)]
        stream = mldpfs.Stream(ref, batch_size, shuffle=True, drop_last=drop_last, global_batch_size=8)
        batches, accumulation_count = (batch["id"].tolist() for _ in range(5) for batch in stream), 8 // batch_size
        for _ in range(read_count * accumulation_count):
            next(batches)
        stream.skip_steps(skip_count)
        resumed = mldpfs.Stream(ref, 8, shuffle=True, drop_last=drop_last)
        resumed.load_state_dict(stream.state_dict())
        step_ids = flatten_lists(next(batches) for _ in range(accumulation_count))
        assert sorted(step_ids) == sorted(next(iter(resumed))["id"]) == expected[read_count + skip_count]

    check()


def test_skip_steps_applies_to_an_iterator_that_has_not_started():
    stream = mldpfs.Stream(write_numbered_rows(8), 2)
    batches = iter(stream)
    stream.skip_steps(3)
    assert list_batch_ids(batches) == [[6, 7]]
    with pytest.raises(mldpfs.InvalidArgument, match="step_count"):
        stream.skip_steps(-1)


def test_rejected_sequence_is_left_out_of_the_attention_arguments():
    def reject_second_sequence(batch):
        if indices := np.flatnonzero(batch["input_ids"][:, 0] == 4).tolist():
            raise mldpfs.RejectedRows(dict.fromkeys(indices, "bad tokens"))
        return batch

    ref = mldpfs.write({"input_ids": np.arange(12).reshape(6, 2).tolist()}, "tokens")
    pack = mldpfs.Pack("input_ids", 4, layout="transformers")
    stream = mldpfs.Stream(ref, 3, pack=pack, transform=reject_second_sequence, **SKIP)
    [batch] = stream
    assert batch["input_ids"].tolist() == [[0, 1, 2, 3], [8, 9, 10, 11]]
    assert batch["cu_seq_lens_q"].tolist() == [0, 2, 4, 6, 8]
    assert [(row["position"], row["row_index"]) for row in stream.get_skipped_rows()] == [(1, None)]


def test_rows_are_skipped_after_a_move_to_a_version_with_appended_rows():
    def reject_rows(batch):
        if messages := {index: "bad" for index, key in enumerate(batch["id"]) if key in (30, 45)}:
            raise mldpfs.RejectedRows(messages)
        return batch

    first = mldpfs.Stream(mldpfs.write({"id": range(40)}, "growing"), 8)
    ids = next(iter(first))["id"].tolist()
    ref = mldpfs.write({"id": range(40, 56)}, "growing", append=True)
    stream = mldpfs.Stream(ref, 8, transform=reject_rows, on_error="skip", max_error_rate=0.1)
    stream.load_state_dict(first.state_dict(), allow_changes=True)
    ids += [key for batch in stream for key in batch["id"].tolist()]
    assert ids == [key for key in range(56) if key not in (30, 45)]
    assert [(row["ref"], row["row_index"]) for row in stream.get_skipped_rows()] == [(str(ref), 30), (str(ref), 45)]
