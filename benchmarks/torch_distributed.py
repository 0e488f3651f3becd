"""A local load of torch's distributed checkpoint, against torch's own reader."""

import os
import warnings


def local_load_distributed(inputs):
    import torch.distributed.checkpoint as dcp

    import tensorquay as tq
    from benchmarks.cases import OURS, Case, Ratio, enter

    if not os.path.exists(url := inputs.path("torch-distributed")):
        with warnings.catch_warnings(action="ignore"):  # It warns that there is one process.
            dcp.save(tq.load(inputs.weights(), framework="torch"), checkpoint_id=url, no_dist=True)
    entrants = {OURS: enter("tensorquay_load", url=url), "dcp.load": enter("dcp_load", url=url)}
    return Case("Local load, torch's distributed checkpoint", entrants, [Ratio("dcp.load", 1)])
