"""An unknown key or an impossible value is an error that says where it is, and what was meant."""

import tomllib

import pytest

import tensorquay as tq

UNKNOWN_KEYS = [
    ("cache.max_byte = 1", "cache.max_bytes"),
    ("cache.blocksize = 1", "cache.block_size"),
    ("cache.retries = 1", "io.retries"),
    ("io.max_bytes = 1", "cache.max_bytes"),
    ("filesystems.s3.block_size = 1", "filesystems.s3.cache.block_size"),
    ("filesystems.s3.cache.disk_dr = 'x'", "filesystems.s3.cache.disk_dir"),
    ("filesystems.s3.protcol = 's3'", "filesystems.s3.protocol"),
]
IMPOSSIBLE_VALUES = [
    ("cache.max_bytes = 'lots'", "cache.max_bytes"),
    ("cache.max_bytes = '4K'", "cannot hold one block"),
    ("cache.disk_max_bytes = 50", "cannot hold one block"),
    ("cache.block_size = '2G'", "at most 1GiB"),
    ("cache.block_size = 16", "at least 1KiB"),
    ("io.max_concurrency = 0", "at least 1"),
    ("io.max_buffer_bytes = 'off'", "at least 1KiB"),
    ("io.timeout = -1", "io.timeout"),
    ("cache = 5", "must be a table"),
    ("cache = {max_bytes = '1G', Max-Bytes = '2G'}", "set twice"),
    ("filesystems.my_store.anon = true", "not a valid scheme"),
    ("filesystems.store.protocol = 3", "must name a protocol"),
    ("filesystems.s3.cache.block_size = '1G'", "cannot hold one block"),
    ("cache.disk_dir = '/x'\nfilesystems.s3.cache.disk_max_bytes = '1G'", "a folder has one cap"),
]


def refusal(**tables):
    with pytest.raises(tq.InvalidArgumentError) as caught:
        tq.configure(**tables)
    return str(caught.value)


@pytest.mark.parametrize(
    ("toml", "expected"),
    [(toml, f"nearest valid key is {key}") for toml, key in UNKNOWN_KEYS] + IMPOSSIBLE_VALUES,
)
def test_a_mistake_in_configure_or_the_file_names_its_source(config_file, toml, expected):
    message = refusal(**tomllib.loads(toml))
    assert expected in message
    assert "configure()" in message
    path = config_file(toml)
    assert expected in refusal()
    assert str(path) in refusal()


@pytest.mark.parametrize(
    ("toml", "meant"), [("[cach]", "cache"), ("max_bytes = 1", "cache.max_bytes")]
)
def test_a_wrong_or_missing_section_is_named(config_file, toml, meant):
    config_file(toml)
    assert refusal().endswith(f"nearest valid key is {meant}")


@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        ("TENSORQUAY_CACHE_MAX_BYTES", "is not a size"),
        ("TENSORQUAY_CACHE_MAXBYTES", "TENSORQUAY_CACHE_MAX_BYTES"),
        ("TENSORQUAY_CACHE_DIR", "TENSORQUAY_CACHE_DISK_DIR"),
        ("TENSORQUAY_MAX_BYTES", "TENSORQUAY_CACHE_MAX_BYTES"),
        ("TENSORQUAY_DISK_DIR", "TENSORQUAY_CACHE_DISK_DIR"),
        ("TENSORQUAY_CONFIG_FILE", "is TENSORQUAY_CONFIG"),
        ("TENSORQUAY_FILESYSTEMS_S3_CACHE_BLOCKSIZE", "filesystems.s3.cache.block_size"),
    ],
)
def test_a_mistake_in_the_environment_names_its_variable(monkeypatch, variable, expected):
    monkeypatch.setenv(variable, "lots")
    assert variable in refusal()
    assert expected in refusal()
