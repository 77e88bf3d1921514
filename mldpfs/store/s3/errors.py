"""Classifies the errors of S3 and botocore."""

import ssl

from botocore import exceptions
from botocore.parsers import ResponseParserError

from mldpfs.store.retry import ErrorKind, HttpStatusError, classify_error, classify_status, list_causes

# S3 error codes whose HTTP status alone gives the wrong kind.
_KINDS_BY_CODE = {
    "InvalidObjectState": ErrorKind.PERMANENT,  # 403: the object is archived
    "ConditionalRequestConflict": ErrorKind.TRANSIENT,  # 409
    "OperationAborted": ErrorKind.TRANSIENT,  # 409
    **dict.fromkeys(  # 400, or 200 with an error document
        ["RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch", "InternalError", "SlowDown"],
        ErrorKind.TRANSIENT,
    ),
    **dict.fromkeys(["Throttling", "ThrottlingException", "KMS.ThrottlingException"], ErrorKind.TRANSIENT),  # 400
    **dict.fromkeys(  # 400
        ["ExpiredToken", "ExpiredTokenException", "InvalidToken", "TokenRefreshRequired", "InvalidIdentityToken"],
        ErrorKind.CREDENTIALS_REJECTED,
    ),
    **dict.fromkeys(  # 403
        ["InvalidAccessKeyId", "InvalidTokenId", "SignatureDoesNotMatch", "RequestTimeTooSkewed"],
        ErrorKind.CREDENTIALS_REJECTED,
    ),
    "HeadBadRequest": ErrorKind.CREDENTIALS_REJECTED,  # an expired token is the usual cause
    "NoSuchKey": ErrorKind.NOT_FOUND,
    "NoSuchVersion": ErrorKind.NOT_FOUND,
    "NoSuchBucket": ErrorKind.PERMANENT,
}
CODES_BY_HEAD_STATUS = {400: "HeadBadRequest", 404: "NoSuchKey"}  # a HEAD response has no body to hold a code
_PROVIDER_ERRORS = (
    exceptions.CredentialRetrievalError,
    exceptions.MetadataRetrievalError,
    exceptions.NoCredentialsError,  # also raised when the instance metadata service is throttled
)
_CREDENTIAL_ERRORS = (
    exceptions.PartialCredentialsError,
    exceptions.ProfileNotFound,
    exceptions.SSOError,
    exceptions.TokenRetrievalError,
)
_NETWORK_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.FlexibleChecksumError,
    ResponseParserError,
)


def get_status_and_code(error: BaseException) -> tuple[int, str]:
    """Return the HTTP status and the S3 error code in the cause chain of `error`, or (0, "") without a response."""
    for cause in list_causes(error):
        if isinstance(cause, HttpStatusError):
            return cause.status, cause.code
        if isinstance(cause, exceptions.ClientError):
            status = cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
            if cause.operation_name == "HeadObject":
                return status, CODES_BY_HEAD_STATUS.get(status, "")
            return status, cause.response.get("Error", {}).get("Code") or ""
    return 0, ""


def classify_s3_error(error: BaseException) -> ErrorKind:
    """Classify an exception from any of the S3 clients."""
    status, code = get_status_and_code(error)
    if code in _KINDS_BY_CODE:
        return _KINDS_BY_CODE[code]
    if status:
        # A 404 without an S3 error code comes from a gateway, and says nothing about the key.
        return ErrorKind.TRANSIENT if status in (404, 410) else classify_status(status)
    if _is_certificate_error(error):
        return ErrorKind.PERMANENT
    for cause in list_causes(error):
        # A local file is missing: the credential process, or the web identity token.
        if isinstance(cause, _PROVIDER_ERRORS) or (isinstance(cause, FileNotFoundError) and cause.filename):
            return ErrorKind.CREDENTIALS_UNAVAILABLE
        if isinstance(cause, _CREDENTIAL_ERRORS):
            return ErrorKind.CREDENTIALS_REJECTED
        if isinstance(cause, _NETWORK_ERRORS):
            return ErrorKind.TRANSIENT
    return classify_error(error)


def get_remedy(error: BaseException) -> str:
    """Return the advice for a permanent error, or "" if there is none."""
    if _is_certificate_error(error):
        return "set AWS_CA_BUNDLE to a file with the certificate of the server's authority"
    if get_status_and_code(error)[1] == "InvalidObjectState":
        return "the object is archived, so restore it first"
    return ""


def _is_certificate_error(error: BaseException) -> bool:
    """Return whether a failed certificate verification caused `error`."""
    causes = list_causes(error)
    wrapped = [cause.kwargs.get("error") for cause in causes if isinstance(cause, exceptions.BotoCoreError)]
    return any(isinstance(cause, ssl.SSLCertVerificationError) for cause in [*causes, *wrapped])
