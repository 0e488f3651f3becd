"""Short ways to read files, and to see all that an error would print."""

import traceback

import tensorquay as tq


def read(url, offset=0, length=None, **options):
    with tq.open_random_access(url, storage_options=options or None) as file:
        return file.read(offset, file.size - offset if length is None else length)


def write(url, data, **options):
    with tq.open_writable(url, storage_options=options or None) as file:
        file.append(data)


def everything_shown_by(error):
    """Its messages and those of its causes, without the source lines of a traceback."""
    shown = []
    while error is not None:
        shown += [*traceback.format_exception_only(error), repr(error), repr(vars(error))]
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return "\n".join(shown)
