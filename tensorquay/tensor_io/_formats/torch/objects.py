"""Finds the fields of an object in what a pickle would give it, without knowing its class."""

from dataclasses import replace
from typing import Any, NamedTuple

from tensorquay.tensor_io._formats.torch.pickle import DICT, Call, Global, Persistent, Refused
from tensorquay.tensor_io._formats.torch.tensors import storage_key
from tensorquay.tensor_io._formats.torch.values import as_torch_value
from tensorquay.tensor_io._model.tree import Instance, tensor_refs

_MODULE_DICTS = ("_parameters", "_buffers", "_modules")
_NAMESPACES = ("argparse.Namespace", "types.SimpleNamespace")
_STANDARD = (*_NAMESPACES, "collections.deque")
_WITHOUT_FIELDS = ("torch._utils.", "torch.distributed.tensor.", "numpy.core.", "numpy._core.")


class Fields(NamedTuple):
    """Nodes of a pickle, for the parts of an `Instance`."""

    contents: Any
    details: Any = None
    is_container: bool = False


def type_name_of(node: Any) -> str:
    match node:
        case Call(name="copyreg._reconstructor", args=(Global(name), *_)) | Global(name):
            return name
        case Call(callee=Persistent(id=("module", Global(name), *_))):
            return name
        case Call():
            return node.name.replace("multiarray._reconstruct", "ndarray")
        case Refused():
            return node.type_name
        case Persistent():
            return "persistent reference" if storage_key(node) is None else "torch.Storage"
    return f"builtins.{type(node).__name__}"


def has_fields(node: Any) -> bool:
    """Whether `node` is an object, and no class, tensor or value that we could not read."""
    if type(node) is not Call or as_torch_value(node) is not None:
        return False
    return not node.name.startswith(_WITHOUT_FIELDS) and node.name not in _STANDARD


def standard_fields(node: Any) -> Fields | None:
    """For the containers of the standard library that come back as themselves."""
    match node:
        case Call(name=name, args=(), state=None | Call(name="builtins.dict")) if (
            name in _NAMESPACES
        ):
            return Fields(node.state or Call(DICT))
        case Call(name="collections.deque", args=(), state=None):
            return Fields(node.items or [], None, True)
        case Call(name="collections.deque", args=((), int(most)), state=None):
            fits = len(node.items) <= most < 1 << 63
            return Fields(node.items or [], most, True) if fits else None
    return None


def fields_of(node: Call) -> Fields:
    """An object's items if it has any, or else its attributes, or else its class's arguments."""
    if (members := module_members(node)) is not None:
        return Fields(Call(DICT, pairs=members))
    state, args = node.state, node.args
    match state:
        case (None | Call(name="builtins.dict") as in_dict, Call(name="builtins.dict") as in_slots):
            state = Call(DICT, pairs=[*(in_dict.pairs if in_dict else ()), *in_slots.pairs])
    if node.callee == Global("copyreg._reconstructor"):  # It gets the class, its base and a value.
        args = ()
    if node.pairs:
        return Fields(Call(DICT, pairs=node.pairs), state, True)
    if node.items:
        return Fields(node.items, state, True)
    if state is not None or not args:
        return Fields(Call(DICT) if state is None else state)
    is_enum = len(args) == 1 and not node.is_new
    return Fields(args[0] if is_enum else args)


def as_state_dict(module: Instance) -> Instance:
    """Moves a module's settings to its details, so that its contents match its `state_dict`."""
    if type(module.contents) is not dict:
        return module
    contents = {key: item for key, item in module.contents.items() if tensor_refs(item)}
    details = {key: item for key, item in module.contents.items() if key not in contents}
    return replace(module, contents=contents, details=details)


def module_members(node: Any) -> list[tuple[Any, Any]] | None:
    """What an `nn.Module` holds, under the keys that its `state_dict` would use."""
    if type(node) is not Call or type(node.state) is not Call:
        return None
    attributes = node.state.pairs
    dicts = {
        key: value for key, value in attributes if key in _MODULE_DICTS and type(value) is Call
    }
    if not dicts and not node.name.startswith("__torch__."):
        return None
    members = [pair for found in dicts.values() for pair in found.pairs]
    return members + [(key, value) for key, value in attributes if key not in _MODULE_DICTS]
