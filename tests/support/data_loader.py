"""Reads checkpoints that it has opened from DataLoader workers, while a fetch of its own hangs.

Arguments: a start method, S3 options as JSON, and URLs of which the first is a local path.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import tensorquay as tq

ROWS, ROW_BYTES = 48, 1 << 16


class Rows(torch.utils.data.Dataset):
    def __init__(self, urls):
        self.sources = [
            (tq.open_random_access(url), tq.open(url, "rb"), tq.open_checkpoint(url)["rows"])
            for url in urls
        ]

    def __len__(self):
        return ROWS * len(self.sources)

    def __getitem__(self, index):
        file, stream, handle = self.sources[index // ROWS]
        row = index % ROWS
        offset = file.size - (ROWS - row) * ROW_BYTES
        stream.seek(offset)
        return file.read(offset, ROW_BYTES), stream.read(ROW_BYTES), handle[row].tobytes()


def check(items, expected):
    count = 0
    for count, item in enumerate(items, 1):
        start = (count - 1) % ROWS * ROW_BYTES
        assert list(item) == [expected[start : start + ROW_BYTES]] * 3
    return count


def main(start_method, options, *urls):
    options = json.loads(options)
    tq.register_fsspec("registered", "s3", **options)
    tq.configure(filesystems={"configured": {"protocol": "s3", **options}})
    expected = Path(urls[0]).read_bytes()[-ROWS * ROW_BYTES :]
    rows = Rows(urls)
    loader = torch.utils.data.DataLoader(
        rows,
        batch_size=None,
        collate_fn=tuple,
        num_workers=2 if start_method == "fork" else 1,  # Each spawned one imports torch anew.
        multiprocessing_context=start_method,
        timeout=120,
    )
    print("opened", flush=True)
    with ThreadPoolExecutor(1) as pool:
        input()
        stream = rows.sources[-1][1]
        stream.seek(-ROW_BYTES, 2)
        hanging = pool.submit(stream.read)
        input()
        print("the workers read", check(loader, expected), "rows", flush=True)
        assert hanging.result() == expected[-ROW_BYTES:]
    tq.flush_caches()
    print("the parent read", check(map(rows.__getitem__, range(len(rows))), expected), "rows")


if __name__ == "__main__":
    main(*sys.argv[1:])
