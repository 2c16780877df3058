"""Variables that a module's code names but that its copies have in common: globals and class attributes."""

from types import FunctionType
from typing import Any

from torch import Tensor, nn

from fleetlearn.learning.modules import object_graph
from fleetlearn.learning.modules.module_state import are_tensors_equal, describe_object


def compute_external_fingerprints(module: nn.Module) -> dict[str, Any]:
    """Return, by variable name, a value that changes with each such variable."""
    objects = object_graph.ObjectGraph(module).objects
    functions = [value for value in objects.values() if isinstance(value, FunctionType)]
    variables: dict[str, Any] = {}
    classes: list[type] = [type(layer) for layer in module.modules()]
    for cls in dict.fromkeys(classes):
        functions += object_graph.get_methods(cls).values()
        for base in cls.__mro__:
            if not object_graph.is_from_pytorch(base):
                variables |= {f"{base.__name__}.{name}": value for name, value in vars(base).items() if name[0] != "_"}
    for function in functions:
        if not object_graph.is_from_pytorch(function):
            variables |= object_graph.get_global_values(function)
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            variables |= {name: value for name, cell in cells for value in object_graph.get_cell_contents(cell)}
    return {
        name: repr(value)
        if isinstance(value, object_graph.PRIMITIVE_TYPES)
        else list(map(describe_object, object_graph.collect_variable(value, objects).values()))
        for name, value in variables.items()
    }


def find_original_parameter(loss: Tensor, module: nn.Module, template: nn.Module) -> str | None:
    """Return the name of a parameter whose gradient from `loss` would go to the user's model instead of to `module`.

    `module` is a copy of `template`, and that of the user's model, whose parameters are recognised by their values.
    """
    local_ids, visited = object_graph.ObjectGraph(module).objects.keys(), set[Any]()
    pending: list[Any] = [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is None or node in visited:
            continue
        visited.add(node)
        pending += [child for child, _ in node.next_functions]
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, nn.Parameter) and id(leaf) not in local_ids and (leaf != leaf.flatten()[:1]).any():
            for name, parameter in template.named_parameters():
                if parameter.requires_grad and are_tensors_equal(parameter, leaf.to(parameter.dtype)):
                    return name
    return None
