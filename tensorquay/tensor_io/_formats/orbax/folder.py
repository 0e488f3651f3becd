"""A folder of a checkpoint, on storage that may not list its files."""

from typing import Any

from tensorquay.plugin_api import _errors as errors
from tensorquay.plugin_api._location import Location
from tensorquay.tensor_io._formats.orbax.stores import Stored, parse_json
from tensorquay.tensor_io._formats.source import Source


class Folder:
    def __init__(self, source: Source, location: Location, *, may_list: bool = True) -> None:
        self._source, self.location = source, location
        self.names = source.listing_if_allowed(location) if may_list else {}

    def has(self, path: str) -> bool:
        """Whether there is such a file."""
        if self.names and path.partition("/")[0] not in self.names:
            return False
        try:
            self._source.file(self._file(path))
        except (errors.NotFoundError, errors.FailedPreconditionError):
            return False
        except errors.PermissionDeniedError:
            if self.names:
                raise
            return False  # A store that denies listings also denies that a file is absent.
        return True

    def json(self, path: str) -> Any:
        """None if there is no such file."""
        if not self.has(path):
            return None
        file = self._file(path)
        data = Stored(file, 0, self._source.file(file).size).read(self._source)
        if not self.names and data.lstrip().startswith(b"<"):
            return None  # Some servers answer every URL with a page.
        return parse_json(data, file)

    def unfinished(self, reason: str) -> errors.DataLossError:
        return errors.DataLossError(
            f"this Orbax checkpoint is unfinished: {reason}. It is still being written, or its "
            "save or its copy was interrupted; wait, or open an earlier step",
            url=str(self.location),
        )

    def _file(self, path: str) -> Location:
        location = self.location
        for name in path.split("/"):
            location = location.child(name)
        return location
