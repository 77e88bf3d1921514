"""The keys that `--json` prints for `doctor` and `bench`."""

from mldpfs.diagnostics.bench.measurements import Measurement
from mldpfs.diagnostics.doctor import Finding


def test_finding_keys_are_stable():
    expected = {"check": "cache", "status": "warning", "detail": "small", "remedy": "enlarge it"}
    assert Finding("cache", "warning", "small", "enlarge it").to_dict() == expected


def test_measurement_keys_are_stable():
    assert Measurement(2, 10, 100, 0.5, 1.5, 70).to_dict() == {
        "items_per_second": 5,
        "bytes_per_second": 50,
        "seconds": 2,
        "items": 10,
        "bytes": 100,
        "first_seconds": 0.5,
        "cpu_seconds": 1.5,
        "fetched_bytes": 70,
    }
