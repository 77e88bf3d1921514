"""The one S3 configuration that every S3 client uses, resolved by botocore from the options, variables and profile."""

import functools
import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import botocore.loaders
import botocore.session
import fsspec.config
from botocore.configprovider import ConfiguredEndpointProvider
from botocore.credentials import Credentials
from botocore.endpoint_provider import EndpointProvider, RuleSetStandardLibrary
from botocore.exceptions import BotoCoreError, NoCredentialsError, ProfileNotFound
from botocore.httpsession import get_cert_path
from botocore.utils import ensure_boolean, get_environ_proxies

from mldpfs.errors import AccessDenied, InvalidArgument
from mldpfs.runtime.pools import POOL_SIZES

CONNECT_TIMEOUT_SECONDS = 5
READ_TIMEOUT_SECONDS = 15
# The s3fs options that the fast clients implement. Any other option sends all requests through s3fs.
_FAST_CLIENT_OPTIONS = {"key", "secret", "token", "profile", "anon", "endpoint_url", "region_name", "verify"}


class BucketAddress(NamedTuple):
    """Where and for which region to send a bucket's requests."""

    url: str  # an object's URL is this, a slash and the key
    service_url: str  # `url` without the bucket
    region: str
    is_virtual_hosted: bool


@dataclass(frozen=True)
class S3Config:
    """Never pickle this: `options` includes fsspec's configuration, which may hold secrets from the environment."""

    options: dict[str, Any] = field(repr=False)
    endpoint_url: str  # empty for AWS
    region: str
    ca_bundle: str | None  # None disables certificate verification
    use_fips: bool
    use_dual_stack: bool
    use_acceleration: bool
    use_path_style: bool

    @property
    def endpoint_id(self) -> str:
        """Identify the namespace of bucket names: the endpoint URL, the AWS partition, or "" for standard AWS."""
        if self.endpoint_url:
            return self.endpoint_url
        partition = RuleSetStandardLibrary(_load_botocore_data("partitions")).aws_partition(self.region)["name"]
        return "" if partition == "aws" else str(partition)

    def load_credentials(self) -> Credentials | None:
        """Return botocore's credentials, which renew themselves, or None for anonymous access."""
        options = _flatten_options(self.options)
        if options.get("anon"):
            return None
        if key := options.get("key") or options.get("aws_access_key_id"):
            return Credentials(
                key, options.get("secret") or options.get("aws_secret_access_key", ""), options.get("token")
            )
        credentials = botocore.session.Session(profile=options.get("profile")).get_credentials()
        if credentials is None:
            raise NoCredentialsError
        return credentials

    def resolve_bucket_address(self, bucket: str, region: str | None = None) -> BucketAddress | None:
        """Apply botocore's endpoint rules. Return None if only s3fs can reach `bucket`, for example through a proxy."""
        if not _FAST_CLIENT_OPTIONS.issuperset(_flatten_options(self.options)) or not self.ca_bundle or ":" in bucket:
            return None
        region = region or self.region
        rules = _load_botocore_data("s3/2006-03-01/endpoint-rule-set-1")
        endpoint = EndpointProvider(rules, _load_botocore_data("partitions")).resolve_endpoint(
            Bucket=bucket,
            Region=region,
            Endpoint=self.endpoint_url or None,
            UseFIPS=self.use_fips,
            UseDualStack=self.use_dual_stack,
            Accelerate=self.use_acceleration,
            ForcePathStyle=self.use_path_style,
        )
        scheme = endpoint.properties["authSchemes"][0]
        if (scheme["name"], scheme["signingName"]) != ("sigv4", "s3"):  # a directory bucket or an Outpost
            return None
        is_virtual_hosted = not urlsplit(endpoint.url).path.endswith(f"/{bucket}")
        if is_virtual_hosted:
            service_url = endpoint.url.replace(f"//{bucket}.", "//", 1)
        else:
            service_url = endpoint.url.removesuffix(f"/{bucket}")
        if urlsplit(service_url).scheme in get_environ_proxies(service_url):
            return None
        return BucketAddress(endpoint.url, service_url, scheme["signingRegion"], is_virtual_hosted)

    def build_s3fs_options(self) -> dict[str, Any]:
        """Return the options that make s3fs use this configuration."""
        client_kwargs = {**self.options.get("client_kwargs", {}), "verify": self.ca_bundle or False}
        client_kwargs.pop("endpoint_url", None)
        config_kwargs = {
            "retries": {"total_max_attempts": 1},  # store/retry.py retries, with one deadline
            "max_pool_connections": POOL_SIZES["requests"],
            "connect_timeout": CONNECT_TIMEOUT_SECONDS,
            "read_timeout": READ_TIMEOUT_SECONDS,
            **self.options.get("config_kwargs", {}),
        }
        if not self.endpoint_url:
            config_kwargs["ignore_configured_endpoint_urls"] = True  # the environment may have changed since
        if not config_kwargs.get("region_name") and (self.endpoint_url or not self.options.get("cache_regions")):
            client_kwargs["region_name"] = self.region
        options = {name: value for name, value in self.options.items() if name not in ("verify", "region_name")}
        return options | {
            "endpoint_url": self.endpoint_url or None,
            "client_kwargs": client_kwargs,
            "config_kwargs": config_kwargs,
        }


def resolve_s3_config(storage_options: dict[str, Any]) -> S3Config:
    """Read the options, the environment and the AWS configuration files. This sends no request."""
    options = {**fsspec.config.conf.get("s3", {}), **storage_options}
    options = {name: value for name, value in options.items() if value is not None}
    try:
        return _resolve_with_botocore(options)
    except ProfileNotFound as error:
        raise AccessDenied(
            f"{error}: correct AWS_PROFILE, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        ) from error
    except BotoCoreError as error:
        raise InvalidArgument(f"the AWS configuration is invalid: {error}") from error


def _resolve_with_botocore(options: dict[str, Any]) -> S3Config:
    """Resolve each setting from `options` if it is there, and otherwise from botocore's session."""
    explicit_settings = {**options.get("config_kwargs", {}), **_flatten_options(options)}
    session = explicit_settings.get("session") or botocore.session.Session(
        profile=explicit_settings.get("profile"), include_builtin_handlers=False
    )

    def get_setting(name: str) -> Any:
        return explicit_settings[name] if name in explicit_settings else session.get_config_variable(name)

    endpoint_url = explicit_settings.get("endpoint_url")
    if not endpoint_url and not get_setting("ignore_configured_endpoint_urls"):
        endpoint_url = ConfiguredEndpointProvider(session.full_config, session.get_scoped_config(), "s3").provide()
    verify = explicit_settings.get("verify")
    if verify is None:
        verify = session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE") or True
    s3_section = {**(session.get_config_variable("s3") or {}), **(explicit_settings.get("s3") or {})}
    addressing_style = s3_section.get("addressing_style")
    region = (
        explicit_settings.get("region_name") or session.get_config_variable("region") or os.environ.get("AWS_REGION")
    )
    return S3Config(
        options=options,
        endpoint_url=(endpoint_url or "").rstrip("/"),
        region=region or "us-east-1",
        ca_bundle=os.fspath(get_cert_path(verify)) if verify else None,
        use_fips=bool(get_setting("use_fips_endpoint")),
        use_dual_stack=ensure_boolean(s3_section.get("use_dualstack_endpoint", get_setting("use_dualstack_endpoint"))),
        use_acceleration=ensure_boolean(s3_section.get("use_accelerate_endpoint", False)),
        use_path_style=addressing_style == "path" or (bool(endpoint_url) and addressing_style != "virtual"),
    )


def _flatten_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` with the entries of `client_kwargs` moved to the top level."""
    merged = {**options.get("client_kwargs", {}), **options}
    return {name: value for name, value in merged.items() if name != "client_kwargs"}


@functools.cache
def _load_botocore_data(name: str) -> Any:
    """Load one of botocore's data files. Creating a botocore client instead would load the whole S3 API model."""
    return botocore.loaders.create_loader().load_data(name)
