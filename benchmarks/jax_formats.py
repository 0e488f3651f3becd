"""Local loads of Orbax's and Flax's checkpoints as NumPy arrays, against their own readers."""

from pathlib import Path


def _case(library, url, function):
    from benchmarks.cases import OURS, Case, Ratio, enter

    ours = enter("tensorquay_load", url=url, verify=None)  # Their data has no checksums.
    entrants = {OURS: ours, library: enter(function, url=url)}
    return Case(f"Local load, {library}", entrants, [Ratio(library, 1)])


def local_load_orbax(inputs):
    import orbax.checkpoint as ocp

    import tensorquay as tq

    url = inputs.path("orbax")
    ocp.PyTreeCheckpointer().save(url, tq.load(inputs.weights(), framework="numpy"), force=True)
    return _case("Orbax", url, "orbax_load")


def local_load_flax(inputs):
    from flax.serialization import msgpack_serialize

    import tensorquay as tq

    url = inputs.path("flax_model.msgpack")
    Path(url).write_bytes(msgpack_serialize(tq.load(inputs.weights(), framework="numpy")))
    return _case("Flax", url, "flax_load")
