"""The S3 client that s3fs's options describe, in botocore's blocking form.

It works on the calling threads, so that bytes go between sockets and tensors with no copy, and
TLS runs on every core.
"""

import inspect
import ssl
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from tensorquay._imports import import_part
from tensorquay.filesystems._plugins.net import replies
from tensorquay.filesystems._plugins.s3 import sockets
from tensorquay.filesystems._plugins.s3.refusals import Refusal
from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api._errors import Error, InvalidArgumentError, missing_extra
from tensorquay.plugin_api._options import checked_options
from tensorquay.plugin_api._tables import PluginContext

OPTIONS = frozenset(
    {
        *("anon", "key", "secret", "token", "username", "password", "profile", "session"),
        *("endpoint_url", "use_ssl", "client_kwargs", "config_kwargs", "cache_regions"),
        *("requester_pays", "s3_additional_kwargs", "version_aware", "local_expiry_check"),
        *("fixed_upload_size", "default_block_size", "engine"),
    }
)

_CREDENTIALS = {
    "aws_access_key_id": ("key", "username"),
    "aws_secret_access_key": ("secret", "password"),
    "aws_session_token": ("token",),
}
_LONGEST_CONNECT = 10.0  # Connecting cannot be cancelled.
_POOL_SIZE = 1024  # This is only a cap: connections are opened as they are needed.
_LEAST_BODY_FOR_EXPECT = 1 << 20

# botocore treats any 200, even a proxy's page, as an empty success. So a reply must have a field.
_REQUIRED_FIELD = {
    **dict.fromkeys(("put_object", "upload_part", "complete_multipart_upload"), "ETag"),
    "create_multipart_upload": "UploadId",
    "copy_object": "CopyObjectResult",
    "upload_part_copy": "CopyPartResult",
    "list_objects_v2": "IsTruncated",
    "head_object": "LastModified",
}


class S3Client:
    def __init__(self, context: PluginContext) -> None:
        try:
            import_part("botocore.session")
            import botocore.exceptions
        except ImportError as cause:
            raise missing_extra(f"{context.scheme}://", "botocore", "s3") from cause
        self.options = checked_options(context, OPTIONS)
        self._defaults = dict(self.options.get("s3_additional_kwargs", {}))
        if self.options.get("requester_pays"):
            self._defaults["RequestPayer"] = "requester"
        self._context = context
        self._renewal_lock = threading.Lock()
        handled = sys.exception()
        try:
            self.boto = _create_client(self.options, self._connect_timeout(), self.read_timeout())
        except TypeError as cause:
            raise InvalidArgumentError(f"bad client_kwargs or config_kwargs: {cause}") from cause
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError) as cause:
            error = _translate(cause, handled, {}, [])
            raise error from error.__cause__
        sockets.adapt_connections(self.boto, self._connect_timeout, self.read_timeout)
        self._free_refresh_lock = sockets.adapt_refresh_lock(self.boto)
        self.boto.meta.events.register_last("before-call.s3", _send_body_at_once)

    def _connect_timeout(self) -> Any:
        usual = min(self._context.timeout or _LONGEST_CONNECT, _LONGEST_CONNECT)
        return self.options.get("config_kwargs", {}).get("connect_timeout", usual)

    def read_timeout(self) -> Any:
        return self.options.get("config_kwargs", {}).get("read_timeout", self._context.timeout)

    def call(self, method: str, **parameters: Any) -> Any:
        """Sends one request, adding the `s3_additional_kwargs` that apply to it.

        If the keys are refused and there are newer ones, it is sent once more with those.
        """
        credentials = sockets.credentials_of(self.boto)
        try:
            return self._send(method, parameters)
        except errors.UnauthenticatedError:
            if not self.renew(credentials):
                raise
        if "Body" in parameters:
            parameters["Body"].seek(0)
        return self._send(method, parameters)

    def renew(self, refused: Any) -> bool:
        """Looks for keys again, as botocore does that only once. Tells whether there are others."""
        given = {**self.options.get("client_kwargs", {}), **self.options}
        if any(map(given.get, ("anon", "session", "key", "username", "aws_access_key_id"))):
            return False
        with self._renewal_lock:
            if sockets.credentials_of(self.boto) is not refused:
                return True  # Another thread has renewed them.
            found = None
            with suppress(Exception):  # The file may be half written. The refusal is reported.
                found = _session(self.options).get_credentials()
            if _keys(found) in ([], _keys(refused)):
                return False
            is_replaced = sockets.replace_credentials(self.boto, found)
            self._free_refresh_lock = sockets.adapt_refresh_lock(self.boto)
            return is_replaced

    def _send(self, method: str, parameters: dict[str, Any]) -> Any:
        handled, credentials = sys.exception(), sockets.credentials_of(self.boto)
        try:
            reply = getattr(self.boto, method)(**{**self.defaults_for(method), **parameters})
        except Exception as cause:
            # Only a reply of S3 can quote the keys. Another failure may be that of fetching them.
            operation = self.boto.meta.method_to_api_mapping[method]
            is_reply = getattr(cause, "operation_name", None) == operation
            error = _translate(cause, handled, parameters, _keys(credentials) if is_reply else [])
        except BaseException:
            self._free_refresh_lock()
            raise
        else:
            if reply.get(_REQUIRED_FIELD.get(method, "ResponseMetadata"), {}) != {}:
                return reply
            error = replies.unintelligible()
        try:
            raise error from error.__cause__
        finally:
            del error  # A cycle through this frame would keep the caller's buffers alive.

    def defaults_for(self, method: str) -> dict[str, Any]:
        if not self._defaults:
            return {}
        meta = self.boto.meta
        shape = meta.service_model.operation_model(meta.method_to_api_mapping[method]).input_shape
        return {name: value for name, value in self._defaults.items() if name in shape.members}


def _keys(credentials: Any) -> list[str]:
    """The access key, its secret and any token. The list is empty if they cannot be had."""
    with suppress(Exception):
        return [key for key in credentials.get_frozen_credentials()[:3] if key]
    return []


def _create_client(options: Mapping[str, Any], connect: float | None, read: float | None) -> Any:
    from botocore import UNSIGNED
    from botocore.config import Config

    session = _session(options)
    arguments = {"use_ssl": options.get("use_ssl", True), **options.get("client_kwargs", {})}
    for argument, names in {**_CREDENTIALS, "endpoint_url": ("endpoint_url",)}.items():
        given = [options[name] for name in names if options.get(name)]
        if len(given) > 1:
            raise InvalidArgumentError(f"give either {names[0]} or {names[1]}, not both")
        if given and not arguments.get(argument):
            arguments[argument] = given[0]
    config = {"max_pool_connections": _POOL_SIZE, **options.get("config_kwargs", {})}
    config |= {"connect_timeout": connect, "read_timeout": read or None}
    config.pop("connector_args", None)  # s3fs passes these to aiohttp, which is not used here.
    config["retries"] = {"total_max_attempts": 1, "mode": "standard"}
    config["response_checksum_validation"] = "when_required"  # Ranges come without checksums.
    # Each body has a signed checksum, so it is hashed again with SHA-256 only if the user asks.
    from_profile = session.get_config_variable("s3") or {}
    signs_payload = from_profile.get("payload_signing_enabled", False)
    config["s3"] = {"payload_signing_enabled": signs_payload, **(config.get("s3") or {})}
    if options.get("anon"):
        config["signature_version"] = UNSIGNED
        arguments = {name: value for name, value in arguments.items() if name not in _CREDENTIALS}
    return session.create_client("s3", config=Config(**config), **arguments)


def _session(options: Mapping[str, Any]) -> Any:
    from botocore.credentials import CredentialResolver
    from botocore.session import Session

    given = sockets.botocore_session(options.get("session"))
    if given is None:
        return _sped_up(Session(profile=options.get("profile")))
    if not isinstance(given, Session):
        raise InvalidArgumentError("session must be one of aiobotocore, botocore or boto3")
    if not inspect.iscoroutinefunction(given.get_credentials):
        return given
    session = Session(profile=given.profile)
    for name, value in given.instance_variables().items():
        session.set_config_variable(name, value)
    resolver = CredentialResolver([_AsyncCredentials(given)])
    session.register_component("credential_provider", resolver)
    return _sped_up(session)


def _sped_up(session: Any) -> Any:
    loader = import_part(f"{__package__}.models").shared_loader(
        session.get_config_variable("data_path")
    )
    session.register_component("data_loader", loader)
    parsers = session.get_component("response_parser_factory")
    parsers.set_parser_defaults(timestamp_parser=_parse_time)
    return session


def _parse_time(value: Any) -> Any:
    """botocore's parser takes a tenth of a request's processor time, and most of a listing's."""
    with suppress(ValueError, AttributeError):
        parse = parsedate_to_datetime if value.endswith(" GMT") else datetime.fromisoformat
        if (moment := parse(value)).tzinfo is UTC:
            return moment
    return import_part("botocore.utils").parse_timestamp(value)


class _AsyncCredentials:
    """An aiobotocore session's credentials. It is both botocore's provider and its result."""

    METHOD = method = "aiobotocore"
    account_id = None

    def __init__(self, session: Any) -> None:
        self._session = session

    def load(self) -> "_AsyncCredentials | None":
        from tensorquay.filesystems._plugins.net.event_loop import run

        self._credentials = run(self._session.get_credentials())
        return self if self._credentials else None

    def get_frozen_credentials(self) -> Any:
        from tensorquay.filesystems._plugins.net.event_loop import run

        return run(self._credentials.get_frozen_credentials())

    def get_deferred_property(self, name: str) -> Callable[[], None]:
        return lambda: None


def _send_body_at_once(model: Any, params: dict[str, Any], **others: Any) -> None:
    """`Expect: 100-continue` costs a round trip, which pays only for a large first request."""
    headers = params["headers"]
    if "Expect" in headers and (
        model.name == "UploadPart" or len(params["body"]) < _LEAST_BODY_FOR_EXPECT
    ):
        del headers["Expect"]


def _translate(
    cause: Exception, handled: BaseException | None, parameters: Mapping[str, Any], keys: list[str]
) -> Error:
    """Chains no exception that holds a request, since its headers are credentials."""
    from botocore import exceptions as boto
    from botocore.parsers import ResponseParserError

    if isinstance(cause, boto.ClientError):
        details, reply = cause.response.get("Error", {}), cause.response.get("ResponseMetadata", {})
        code, status = details.get("Code", ""), reply.get("HTTPStatusCode", 500)
        if code == "NoSuchBucket" and "Bucket" in parameters:
            return replies.no_such_bucket(parameters["Bucket"])
        code = None if not code or code.isdecimal() else code
        reason, headers = details.get("Message") or "", reply.get("HTTPHeaders", {})
        refusal = Refusal(cause.operation_name, status, code, reason, headers)
        return refusal.as_error(parameters, keys)
    root = sockets.root_cause(cause, handled)
    if isinstance(root, Error):
        return root
    error: Error
    if isinstance(root, ssl.SSLCertVerificationError):
        error = replies.untrusted(root, "AWS_CA_BUNDLE, or as `verify` in client_kwargs")
    elif isinstance(cause, boto.HTTPClientError) and isinstance(root, ValueError):
        return InvalidArgumentError("a credential or a header holds a character that it cannot")
    elif isinstance(cause, boto.SSLError) and isinstance(root, FileNotFoundError):
        error = InvalidArgumentError("the CA bundle or the client certificate does not exist")
    elif isinstance(cause, boto.HTTPClientError | boto.ConnectionError | boto.IncompleteReadError):
        error = replies.interruption(root)
    elif isinstance(cause, ResponseParserError):
        return replies.unintelligible()
    elif isinstance(cause, boto.NoCredentialsError):
        return errors.UnauthenticatedError(
            "no credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or "
            "AWS_PROFILE, or give the options key and secret, or anon=True for a public bucket"
        )
    elif isinstance(
        cause,
        boto.PartialCredentialsError
        | boto.CredentialRetrievalError
        | boto.SSOError
        | boto.TokenRetrievalError,
    ):
        return errors.UnauthenticatedError(str(cause))
    elif isinstance(cause, boto.ParamValidationError | boto.ProfileNotFound | ValueError):
        return InvalidArgumentError(" ".join(str(cause).split()))
    else:
        return errors.UnknownError(f"{type(cause).__name__}: {cause}")
    if isinstance(root, OSError):
        error.__cause__ = root
    return error
