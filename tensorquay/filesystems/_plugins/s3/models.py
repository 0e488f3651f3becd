"""Loads botocore's API descriptions from its usual places, in half the time and only once.

It overrides only documented methods of `botocore.loaders`.
"""

import gzip
import json
import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

from botocore.exceptions import DataNotFoundError
from botocore.loaders import JSONFileLoader, Loader, create_loader


class _FileLoader(JSONFileLoader):  # type: ignore[misc]
    def load_file(self, file_path: str) -> Any:
        """Plain dicts keep their order too, and are made faster than botocore's OrderedDicts."""
        for suffix, unpack in ((".json", bytes), (".json.gz", gzip.decompress)):
            if os.path.isfile(file_path + suffix):
                with open(file_path + suffix, "rb") as file:
                    return json.loads(unpack(file.read()))
        return super().load_file(file_path)


class _Services:
    """Finds one service without visiting the folders of the 400 others."""

    def __init__(self, versions: Callable[[str], Any], names: Callable[[], list[str]]) -> None:
        self._versions, self._names = versions, names

    def __contains__(self, name: str) -> bool:
        try:
            return bool(self._versions(name))
        except DataNotFoundError:
            return False

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())


class _Loader(Loader):  # type: ignore[misc]
    FILE_LOADER_CLASS = _FileLoader

    def list_available_services(self, type_name: str) -> _Services:
        versions = partial(self.list_api_versions, type_name=type_name)
        return _Services(versions, partial(super().list_available_services, type_name))


@cache
def shared_loader(data_path: str | None) -> Any:
    """Each session would parse and keep its own 20 MB of descriptions, which hold no keys."""
    paths = create_loader(data_path).search_paths
    return _Loader(extra_search_paths=paths, include_default_search_paths=False)
