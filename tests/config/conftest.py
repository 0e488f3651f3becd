import pytest


@pytest.fixture
def config_file(tmp_path, monkeypatch):
    """Writes text or bytes to the file that TENSORQUAY_CONFIG names, and gives its path."""

    def write(content):
        path = tmp_path / "settings.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        monkeypatch.setenv("TENSORQUAY_CONFIG", str(path))
        return path

    return write
