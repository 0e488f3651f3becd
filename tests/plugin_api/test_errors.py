import errno
import pickle
import traceback

import pytest

import tensorquay as tq
from tensorquay.plugin_api._redaction import redact
from tests.support.vault import changed, raising

ERRORS = [getattr(tq, name) for name in tq.__all__ if name.endswith("Error") and name != "Error"]
SECRET = "hunter" + "22"  # In two parts, so that no source line in a traceback holds it.


def error_from(cause, **options):
    tq.configure(io={"retries": 0})
    tq.register_filesystem("vault", changed(stat=raising(cause)))
    with pytest.raises(tq.Error) as caught:
        tq.fs.stat("vault:///a", storage_options=options)
    return caught.value


def test_each_code_has_one_error():
    assert sorted(kind.code for kind in ERRORS) == sorted(set(tq.Code) - {tq.Code.OK})


@pytest.mark.parametrize(
    ("ours", "builtin"),
    [
        (tq.NotFoundError, FileNotFoundError),
        (tq.AlreadyExistsError, FileExistsError),
        (tq.PermissionDeniedError, PermissionError),
        (tq.UnauthenticatedError, PermissionError),
        (tq.InvalidArgumentError, ValueError),
        (tq.OutOfRangeError, EOFError),
        (tq.UnimplementedError, NotImplementedError),
        (tq.UnavailableError, ConnectionError),
        (tq.DeadlineExceededError, TimeoutError),
        (tq.DataLossError, OSError),
    ],
)
def test_an_error_is_caught_as_the_built_in(ours, builtin):
    assert isinstance(ours("message"), builtin)


@pytest.mark.parametrize("kind", ERRORS)
def test_an_error_survives_pickling(kind):
    error = kind("message", url="s3://b/k", payload={"n": 1})
    error.partial = b"ab"
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.payload) == (kind, "s3://b/k: message", {"n": 1})
    assert (copy.partial, getattr(copy, "errno", 0)) == (b"ab", getattr(error, "errno", 0))


@pytest.mark.parametrize(
    ("cause", "kind"),
    [
        (FileNotFoundError(), tq.NotFoundError),
        (KeyError("/a"), tq.NotFoundError),
        (KeyError("a bug"), tq.UnknownError),
        (FileExistsError(), tq.AlreadyExistsError),
        (IsADirectoryError(), tq.FailedPreconditionError),
        (NotADirectoryError(), tq.FailedPreconditionError),
        (OSError(errno.ENOTEMPTY, "not empty"), tq.FailedPreconditionError),
        (OSError(errno.ENOSPC, "full"), tq.ResourceExhaustedError),
        (OSError(errno.EROFS, "read-only"), tq.PermissionDeniedError),
        (ConnectionResetError(), tq.UnavailableError),
        (TimeoutError(), tq.DeadlineExceededError),
        (NotImplementedError(), tq.UnimplementedError),
        (ValueError("bad"), tq.InvalidArgumentError),
        (ZeroDivisionError(), tq.UnknownError),
    ],
)
def test_a_built_in_exception_is_mapped_placed_and_chained(cause, kind):
    error = error_from(cause)
    assert (type(error), error.url) == (kind, "vault:///a")
    assert cause in (error.__cause__, error.__cause__.__cause__)


def test_a_plugin_s_own_error_passes_through_and_gains_a_url():
    cause = tq.DataLossError("torn", payload={"n": 1})
    assert error_from(cause) is cause
    assert str(cause) == "vault:///a: torn"


def test_an_interruption_is_not_mapped():
    tq.register_filesystem("vault", changed(stat=raising(KeyboardInterrupt)))
    with pytest.raises(KeyboardInterrupt):
        tq.fs.exists("vault:///a")


def test_a_failure_in_the_middle_of_a_listing_is_mapped():
    def children(fs, path):
        yield "a", None
        raise PermissionError

    tq.register_filesystem("vault", changed(get_children=children))
    with pytest.raises(tq.PermissionDeniedError):
        tq.fs.listdir("vault:///")


@pytest.mark.parametrize(
    "url",
    [
        f"https://host/a?X-Amz-Signature={SECRET}&b=1",
        f"https://host/a?opaque={SECRET}",
        f"https://{SECRET}@host/a",
        f"sftp://user:{SECRET}@host/a",
        f"sftp://user:p@{SECRET}@host/a",
        f"az://container/a?sv=1&sig={SECRET}",
        f"zip://a::https://host/b.zip?x={SECRET}",
    ],
)
def test_no_traceback_shows_the_secret_in_a_url(url):
    error = error_from(OSError(f"cannot fetch '{url}': refused"))
    assert SECRET not in "".join(traceback.format_exception(error))
    assert "refused" in str(error)


@pytest.mark.parametrize("options", [{"secret": SECRET}, {"headers": {"X-Custom": SECRET}}])
@pytest.mark.parametrize("kind", [RuntimeError, tq.UnauthenticatedError])
def test_no_traceback_shows_a_secret_option(options, kind):
    error = error_from(kind(f"{SECRET} was refused"), **options)
    assert SECRET not in "".join(traceback.format_exception(error)) + repr(error)


@pytest.mark.parametrize("url", ["s3://b/what?.bin", "abfs://box@account/a", "http://host:80/a@b"])
def test_a_url_without_a_secret_is_shown_whole(url):
    assert redact(url) == url
