"""The private APIs of gokart and Ray that the integrations use."""

import numpy as np
import pytest


def test_gokart_targets_have_the_hooks_that_version_target_implements():
    target = pytest.importorskip("gokart.target")
    hooks = {"_exists", "_load", "_dump", "_remove", "_get_task_lock_params", "_last_modification_time", "_path"}
    assert target.TargetOnKart.__abstractmethods__ == hooks


def test_ray_tensor_type_has_the_expected_name_and_shape(ray):
    [block] = ray.get(ray.data.from_numpy(np.zeros((1, 2, 3))).to_arrow_refs())
    data_type = block.schema.field("data").type
    assert data_type.extension_name.startswith("ray.data.arrow_tensor") and tuple(data_type.shape) == (2, 3)
