"""The private and undocumented APIs of other libraries that the stores and external files use. No request is sent."""

import inspect
import weakref

import botocore.loaders
import fsspec
import pytest
import s3fs
from botocore.configprovider import ConfiguredEndpointProvider
from botocore.endpoint_provider import EndpointProvider, RuleSetStandardLibrary

from tests.support.azurite import format_connection_string
from tests.support.scripted_s3 import ScriptedS3


def list_parameters(function):
    return list(inspect.signature(function).parameters)


def test_botocore_exposes_its_endpoint_rules():
    loader = botocore.loaders.create_loader()
    partitions = loader.load_data("partitions")
    provider = EndpointProvider(loader.load_data("s3/2006-03-01/endpoint-rule-set-1"), partitions)
    endpoint = provider.resolve_endpoint(Bucket="bucket", Region="eu-west-1")
    assert endpoint.properties["authSchemes"][0]["signingRegion"] == "eu-west-1"
    assert RuleSetStandardLibrary(partitions).aws_partition("cn-north-1")["name"] == "aws-cn"
    assert list_parameters(ConfiguredEndpointProvider)[:3] == ["full_config", "scoped_config", "client_name"]


def test_s3fs_exposes_raw_operations():
    assert inspect.iscoroutinefunction(s3fs.S3FileSystem._call_s3)
    assert list_parameters(s3fs.S3FileSystem._call_s3)[:2] == ["self", "method"]
    assert callable(s3fs.S3FileSystem.call_s3) and s3fs.S3FileSystem.retries > 1


def test_fsspec_exposes_path_conversion_and_range_hook():
    assert fsspec.filesystem("memory")._strip_protocol("memory://a/b") == "/a/b"
    assert list_parameters(fsspec.spec.AbstractBufferedFile._fetch_range) == ["self", "start", "end"]


def test_gcsfs_exposes_its_request_helpers():
    core = pytest.importorskip("gcsfs.core")
    for name in ("_request", "_set_session", "_format_path", "_get_params", "_get_headers", "_process_object"):
        assert callable(getattr(core.GCSFileSystem, name))
    assert isinstance(core.GCSFileSystem._location, property)
    assert {"consistency", "mode"} <= set(list_parameters(core.simple_upload))


def test_adlfs_exposes_its_client_and_finalizer():
    adlfs = pytest.importorskip("adlfs")
    with ScriptedS3() as server:
        fs = adlfs.AzureBlobFileSystem(connection_string=format_connection_string(server.url), skip_instance_cache=True)
    assert callable(fs.service_client.get_blob_client) and fs.sync_credential is None
    assert any(isinstance(reference.__callback__, weakref.finalize) for reference in weakref.getweakrefs(fs))
