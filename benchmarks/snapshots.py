"""A cold snapshot of a mirrored model, against loading it straight from the bucket."""

import os
import shutil

from benchmarks.remote import BUCKET


def remote_snapshot(inputs):
    import tensorquay as tq
    from benchmarks.cases import OURS, Case, Ratio, enter

    os.mkdir(source := inputs.path("snapshot-source"))
    shutil.copyfile(inputs.weights(), f"{source}/model.safetensors")
    remote, url = inputs.remote(False), f"s3://{BUCKET}/mirror"
    tq.sync(source, url, storage_options=remote.login)
    shutil.rmtree(source)
    entrants = {
        OURS: enter("tensorquay_snapshot", url=url, disk_dir=inputs.path("snapshots")),
        "our load": enter("tensorquay_load", url=url),
    }
    return Case("Cold snapshot", entrants, [Ratio("our load", 1.3)], None, remote.environment)
