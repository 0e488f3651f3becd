"""Installs plugin packages as pip would leave them."""

import uuid

WORKING_PLUGIN = """
import tensorquay as tq
plugin = tq.PluginOps(
    filesystem=tq.FilesystemOps(
        init=lambda context: None, cleanup=lambda fs: None, stat=lambda fs, path: tq.FileStat(7)
    )
)
"""


def install_plugin(folder, monkeypatch, scheme, source):
    """A package whose module has `source`, with `plugin` as its entry point. Gives its name."""
    name = f"plugin_{uuid.uuid4().hex}"
    metadata = folder / f"{name}-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        f"[tensorquay.filesystems]\n{scheme}={name}:plugin\n"
    )
    (folder / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(folder)
    return name
