import os
from pathlib import Path

ROOT = Path(__file__).parents[1]


def is_ours(folder):
    """Tools' caches, build output and virtual environments are not part of the repository."""
    generated = folder.name.startswith(".") or folder in (ROOT / "build", ROOT / "dist")
    return not generated and not (folder / "pyvenv.cfg").exists()


def test_no_folder_has_more_than_20_modules():
    modules = {}
    for path, folders, files in os.walk(ROOT):
        folders[:] = [name for name in folders if is_ours(Path(path, name))]
        modules[os.path.relpath(path, ROOT)] = sum(name.endswith(".py") for name in files)
    assert modules["tensorquay"] > 0
    assert {folder: count for folder, count in modules.items() if count > 20} == {}
