"""Operations for `tf.io.gfile` and for ours. As a script, it prints TensorFlow's results.

Each case runs in a fresh working directory, `root`, and its result includes what is left there.
"""

import json
import os
import sys
import warnings
from pathlib import Path

FILES = {
    "text": "één\r\ntwo\nend".encode(),
    "other": b"other",
    "dir/a.bin": b"a",
    "dir/.hidden": b"",
    "dir/sub/b.bin": b"b",
}

SAME = [
    *(
        f"g.{operation}({path!r})"
        for operation in ("exists", "isdir", "rmtree")
        for path in ("text", "dir", "dir/", "missing", "missing/x", b"text")
    ),
    "[g.exists(''), g.isdir(''), g.exists('text/x'), g.exists(Path('text'))]",
    *(f"sorted(g.listdir({path!r}))" for path in ("dir", "dir/", "empty", "text", "missing")),
    *(f"g.remove({path!r})" for path in ("text", "dir", "missing")),
    *(f"g.mkdir({path!r})" for path in ("new", "dir", "missing/x", "text/x")),
    *(f"g.makedirs({path!r})" for path in ("new/a/b", "dir", "text", "text/x", "")),
    *(
        f"g.{operation}({source!r}, {target!r}, overwrite={overwrite})"
        for operation in ("copy", "rename")
        for source, target in [
            ("text", "new"),
            ("text", "other"),
            ("missing", "new"),
            ("text", "missing/x"),
            ("text", "dir"),
        ]
        for overwrite in (False, True)
    ),
    *(
        f"g.rename('dir', {target!r}, overwrite={overwrite})"
        for target in ("new", "empty", "dir", "dir/sub/x", "missing/x", "text")
        for overwrite in (False, True)
    ),
    "g.rename('empty', 'dir', overwrite=True)",
    "g.rename('text', 'text', overwrite=True)",
    *(
        f"sorted(g.glob({pattern}))"
        for pattern in (
            *("'*'", "'./t*'", "'text'", "'dir/*'", "'*/*.bin'", "'dir/?.bin'", "'dir/[a-c].bin'"),
            *("'dir/[^a]*'", "'dir/**'", "'dir/**/*.bin'", "'missing/*'", "'dir/sub'", "''"),
            *("root + '/dir/*'", "'file://' + root + '/dir/*'", "['dir/a*', 'dir/s*']"),
        )
    ),
    "tidy(g.walk('dir'))",
    "tidy(g.walk('dir/', topdown=False))",
    "tidy(g.walk(Path('dir')))",
    "[tidy(g.walk('missing')), tidy(g.walk('text'))]",
    "os.symlink('../dir/sub', 'empty/link') or tidy(g.walk('empty'))",
    "[g.stat('text').length, g.stat('text').is_directory, g.stat('dir').is_directory]",
    "os.utime('text', (5, 5)) or g.stat('text').mtime_nsec",
    "g.stat('missing')",
    "[g.join('a', 'b', 'c'), g.join('gs://a/', 'b'), g.join('a', '/b'), g.join(Path('a'), '')]",
    "{'', 'file'} <= set(g.get_registered_schemes())",
    "use('text', 'r', 'f.name, f.mode, f.size(), f.seekable(), f.read(), f.read(), f.tell()')",
    "use('text', 'r', 'f.read(2), f.tell(), f.readline(), f.readlines(), f.readline()')",
    "use('text', 'r', 'f.next(), list(f)')",
    "use('text', 'r', 'f.read(1)')",
    "use('text', 'rb', 'f.seek(2), f.read(3), f.seek(1, 1), f.tell(), f.seek(-3, 2), f.read(9)')",
    "use('text', 'rb', 'f.seek(-1)')",
    "use('text', 'rb', 'f.seek(99)')",
    "use('text', 'rb', 'f.seek(0, 3)')",
    "use('text', 'rb', 'f.fileno()')",
    "use('text', 'r', 'f.write(\"x\")')",
    "use('text', 'r+', 'f.read()')",
    "use('text', 'x', '')",
    "use('missing', 'r', 'f.mode')",
    "use('missing', 'r', 'f.read()')",
    "use('dir', 'r', 'f.read()')",
    "use('missing/x', 'w', 'f.write(\"x\")')",
    "use('dir', 'w', 'f.write(\"x\")')",
    "use('new', 'w', 'f.closed, f.close(), f.closed')",
    *(
        f"use('text', {mode!r}, 'f.write(\"é\"), f.write(b\"b\"), f.flush(), f.size()')"
        for mode in ("w", "wb", "a", "ab", "w+", "r+")
    ),
    "use('text', 'w', 'f.write(\"é\"), f.tell()')",
    "use('text', 'a', 'f.write(\"é\"), f.tell()')",
    "use('other', 'a+', 'f.write(\"x\"), f.flush(), f.read()')",
]

# Each with our result. docs/integrations.md lists them all.
DIFFERENT = {
    "use('text', 'w', 'f.write(\"half\"), 1 / 0')": ["ZeroDivisionError", {}],
    "use('other', 'w', 'f.write(\"x\"), f.flush(), Path(\"other\").read_text()')": [
        "[None, None, 'other']",
        {"other": "x"},
    ],
    "g.GFile('other', 'w').write('dropped')": ["None", {}],
    "use('other', 'w+', 'f.write(\"new\"), f.flush(), f.read()')": ["UnimplementedError", {}],
    "use('other', 'w', 'f.read()')": ["PermissionDeniedError", {}],
    "use('other', 'r', 'f.close(), f.read()')": ["InvalidArgumentError", {}],
    "use('text', 'rb', 'f.readline()[-2:]')": [r"[b'\r\n']", {}],
    "g.copy('other', 'other', overwrite=True)": ["None", {}],
    "g.copy('dir', 'new')": ["FailedPreconditionError", {}],
    "os.symlink('../dir', 'empty/link') or g.rmtree('empty')": ["None", {"empty": None}],
    "g.mkdir('text')": ["AlreadyExistsError", {}],
    "os.utime('text', ns=(5, 5)) or g.stat('text').mtime_nsec": ["5", {}],
    "g.stat('dir').length": ["0", {}],
    "tidy(g.walk('missing', onerror=id))": ["[]", {}],
}


def tidy(walk):
    return [(top, sorted(directories), sorted(files)) for top, directories, files in walk]


def run(gfile, case, root):
    """What `case` gives or raises, and the files that it has changed."""

    def use(name, mode, expression):
        with gfile.GFile(name, mode) as file:
            return eval(f"[{expression}]", {"f": file, "Path": Path})

    def contents():
        return {
            str(path.relative_to(root)): path.read_text("latin-1") if path.is_file() else "folder"
            for path in Path(root).rglob("*")
        }

    Path(root, "empty").mkdir(parents=True)
    for name, data in FILES.items():
        Path(root, name).parent.mkdir(exist_ok=True)
        Path(root, name).write_bytes(data)
    before = contents()
    os.chdir(root)
    names = {"g": gfile, "use": use, "tidy": tidy, "root": root, "os": os, "Path": Path}
    try:
        with warnings.catch_warnings(action="ignore"):
            outcome = repr(eval(case, names)).replace(root, "ROOT")
    except Exception as error:
        outcome = type(error).__name__
    after = contents()
    changed = sorted(name for name in {*before, *after} if before.get(name) != after.get(name))
    return [outcome, {name: after.get(name) for name in changed}]


if __name__ == "__main__":
    import tensorflow as tf

    cases = enumerate([*SAME, *DIFFERENT])
    results = {case: run(tf.io.gfile, case, f"{sys.argv[1]}/{n}") for n, case in cases}
    results["names"] = [name for name in dir(tf.io.gfile) if not name.startswith("_")]
    print(json.dumps(results))
