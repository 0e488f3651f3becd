"""Saves and loads of JAX arrays beside Orbax, each in its own format, with a bfloat16 model."""

import shutil
from functools import partial

from benchmarks.contenders import Work, _set_page_cache, _tensorquay
from benchmarks.incremental import _source


def _tensorquay_calls(url):
    tq = _tensorquay(url)
    return partial(tq.save, url), lambda template: tq.load(url, like=template)


def _orbax_calls(url, compress):
    import jax
    import orbax.checkpoint as ocp

    checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=compress))

    def load(template):
        arguments = jax.tree.map(lambda it: ocp.ArrayRestoreArgs(sharding=it.sharding), template)
        return checkpointer.restore(url, args=ocp.args.PyTreeRestore(template, arguments))

    return partial(checkpointer.save, url), load


def _work(job, source, url, save, load):
    import jax

    state = _tensorquay(source).load(source, framework="jax")
    sharding = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    template = jax.tree.map(
        lambda it: jax.ShapeDtypeStruct(it.shape, it.dtype, sharding=sharding), state
    )
    shutil.rmtree(url, ignore_errors=True)
    if job == "save":
        return Work(lambda: save(state), lambda _: jax.device_get(load(template)))
    save(state)
    _set_page_cache(url)
    return Work(
        lambda: jax.block_until_ready(load(template)),
        lambda loaded: (
            state.clear() or jax.device_get(loaded)
        ),  # The load may not reuse its memory.
    )


def tensorquay_work(job, source, url):
    return _work(job, source, url, *_tensorquay_calls(url))


def orbax_work(job, source, url, compress):
    return _work(job, source, url, *_orbax_calls(url, compress))


def beside_orbax(inputs, job):
    from benchmarks.cases import OURS, Case, Ratio, enter

    shared = {"job": job, "source": _source(), "url": inputs.path("jax")}
    peers = {
        "Orbax": enter("jax_arrays.orbax_work", compress=True, **shared),
        "Orbax, uncompressed": enter("jax_arrays.orbax_work", compress=False, **shared),
    }
    entrants = {OURS: enter("jax_arrays.tensorquay_work", **shared), **peers}
    return Case(f"Local {job}, JAX arrays", entrants, [Ratio(peer, 1) for peer in peers])
