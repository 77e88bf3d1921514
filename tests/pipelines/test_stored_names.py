"""Names that pipelines store: in compiled KFP pipelines, and in gokart's task ids and workspaces."""

import pytest


def test_kfp_component_and_parameter_names_are_stable():
    pytest.importorskip("kfp")
    from mldpfs.pipelines.kfp import components

    specs = [component.component_spec for component in components("image")]
    assert {spec.name: (" ".join(spec.inputs), " ".join(spec.outputs)) for spec in specs} == {
        "mldpfs-import": ("source ref format pattern key append options", "dataset summary metrics"),
        "mldpfs-split": ("source sides part into by tfx", "dataset summary metrics"),
        "mldpfs-package": ("source into parts where", "dataset summary metrics"),
        "mldpfs-export": ("source format split where tfx options", "files summary metrics"),
    }


def test_gokart_parameter_text_is_stable():
    pytest.importorskip("gokart")
    from mldpfs.pipelines.gokart import Read

    text = '{"columns": ["id"], "digest": "ab", "ref": "t@1.0.0", "split": "train", "where": "id > 1"}'
    read = Read("t@1.0.0", ["id"], "id > 1", "train", digest="ab", cache_size="1GB")
    assert read.gokart_serialize() == text
    assert Read.gokart_deserialize(text) == read
