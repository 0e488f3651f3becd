import os
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorquay as tq
from tensorquay.plugin_api._glob import compile_component, escape
from tensorquay.plugin_api._location import parse_url


@pytest.mark.parametrize(
    ("url", "scheme", "path"),
    [
        ("vault:///a", "vault", "/a"),
        ("S3://Bucket/a b?#%41", "s3", "Bucket/a b?#%41"),
        ("https://host/a%2Fb?x=%2F", "https", "host/a%2Fb?x=%2F"),
        ("zip://a::s3://b/c.zip", "zip", "a::s3://b/c.zip"),
        ("file:///a", "file", "/a"),
        ("file://localhost/a", "file", "/a"),
        ("/a::b[1]/../c", "file", "/a::b[1]/../c"),
        (Path("/a"), "file", "/a"),
    ],
)
def test_a_path_is_what_follows_the_scheme(url, scheme, path):
    assert parse_url(url) == (scheme, path)


@pytest.mark.parametrize("path", ["a", "./s3:/a", "notes:/a", "a::b"])
def test_a_bare_path_is_made_absolute_at_the_call(path):
    assert parse_url(path, {"s3"}) == ("file", f"{os.getcwd()}/{path}")


def test_a_url_that_went_through_pathlib_is_explained():
    with pytest.raises(tq.InvalidArgumentError, match=r"s3://b/k.*pathlib\.Path"):
        tq.fs.stat(Path("s3://b/k"))


@pytest.mark.parametrize("url", ["", "a\0b", None, 3])
def test_what_is_no_path_is_refused(url):
    with pytest.raises(tq.InvalidArgumentError):
        tq.fs.stat(url)


@pytest.mark.parametrize(
    ("url", "name", "sibling"),
    [
        ("s3://b/dir/a?b/", "a?b", "s3://b/dir/x y"),
        ("https://h/dir/a%20b?sig=1/2", "a b", "https://h/dir/x%20y?sig=1/2"),
        ("zip://dir/a::s3://b/c.zip", "a", "zip://dir/x y::s3://b/c.zip"),
        ("zip://a::/c.zip", "a", "zip://x y::/c.zip"),
        ("/a", "a", "/x y"),
    ],
)
def test_a_sibling_keeps_the_query_or_the_outer_url(url, name, sibling):
    assert (parse_url(url).name, parse_url(url).sibling("x y").url) == (name, sibling)


def matches(pattern, name):
    matcher = compile_component(pattern)
    return matcher == name if isinstance(matcher, str) else bool(matcher.fullmatch(name))


@given(
    st.lists(st.sampled_from(["a", "b", ".", "*", "?", "[ab]", "[!a]", "[a-c]", "[]a]", "[a-]"])),
    st.text("abc.]-\n", max_size=5),
)
def test_patterns_match_as_in_fnmatch(parts, name):
    assert matches("".join(parts), name) == fnmatchcase(name, "".join(parts))


@given(st.text("a*?[]\\!^-", min_size=1))
def test_an_escaped_name_is_literal(name):
    assert compile_component(escape(name)) == name


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("*", [".hidden", "a[1]", "link", "sub"]),
        ("*/", ["link", "sub"]),
        ("*/b", ["link/b", "sub/b"]),
        ("**/b", ["sub/b"]),
        ("sub/**", ["sub/b"]),
        (r"a\[1]", ["a[1]"]),
        ("a[*", ["a[1]"]),
        ("a[1]", []),
    ],
)
def test_glob_finds(tmp_path, pattern, found):
    (tmp_path / "sub").mkdir()
    (tmp_path / "link").symlink_to("sub")
    for name in (".hidden", "a[1]", "sub/b"):
        (tmp_path / name).touch()
    assert tq.fs.glob(f"{tmp_path}/{pattern}") == [f"{tmp_path}/{name}" for name in found]


def test_a_backward_range_is_refused(tmp_path):
    with pytest.raises(tq.InvalidArgumentError, match="backwards"):
        tq.fs.glob(f"{tmp_path}/[z-a]")
