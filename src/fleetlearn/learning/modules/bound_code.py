"""Code that reaches a module's layers or tensors other than through `self`. Each copy needs its own version."""

from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from fleetlearn.learning.modules import object_graph

_MEMBER_TYPES = (nn.Module, Tensor, list, dict, set)


class BoundCode:
    """Adds that code, and the variables on its path to the module, to `graph`."""

    def __init__(self, graph: object_graph.ObjectGraph) -> None:
        self._graph = graph
        self._member_ids = {key for key in graph.attribute_ids if isinstance(graph.objects[key], _MEMBER_TYPES)}
        self._is_bound_by_id: dict[int, bool] = {}
        instances = [
            value
            for value in graph.objects.values()
            if hasattr(value, "__dict__") and not isinstance(value, Tensor | FunctionType | MethodType)
        ]
        by_class = {cls: self._find_methods(cls) for cls in set(map(type, instances))}
        self.methods = [(value, by_class[type(value)]) for value in instances if by_class[type(value)]]
        """Layers and other objects, each with the methods to override in its class."""
        self.namespaces: dict[int, dict[str, Any]] = {}
        """The global variables to replace, by the id of their file's namespace."""
        graph.add_variables(method for _, methods in self.methods for method in methods.values())
        checked = set[FunctionType]()
        while functions := [
            each for each in graph.objects.values() if type(each) is FunctionType and each not in checked
        ]:
            checked.update(functions)
            for function in functions:
                if values := self._find_globals(function):
                    self.namespaces.setdefault(id(function.__globals__), {}).update(values)
                    graph.add_variables(values.values())

    def reaches_state(self, value: Any) -> bool:
        """Return True if `value`, which is outside the module, reaches a part of it or a variable of its hooks."""
        self._member_ids |= {key for key, each in self._graph.objects.items() if isinstance(each, _MEMBER_TYPES)}
        self._is_bound_by_id.clear()
        return self._is_bound(value)

    def _find_methods(self, cls: type) -> dict[str, FunctionType]:
        return {name: method for name, method in object_graph.get_methods(cls).items() if self._is_bound(method)}

    def _find_globals(self, function: FunctionType) -> dict[str, Any]:
        if object_graph.is_from_pytorch(function):
            return {}
        return {
            name: value for name, value in object_graph.get_global_values(function).items() if self._is_bound(value)
        }

    def _is_bound(self, value: Any) -> bool:
        """Return True if `value` is a part of the module or reaches one."""
        if id(value) not in self._is_bound_by_id:
            self._is_bound_by_id[id(value)] = False  # Ends recursion through a cycle.
            self._is_bound_by_id[id(value)] = any(map(self._refers_to_member, self._list_objects(value)))
        return self._is_bound_by_id[id(value)]

    def _list_objects(self, value: Any) -> list[Any]:
        reached = object_graph.collect_variable(value, self._member_ids)
        return [value, *(child for each in reached.values() for child in object_graph.get_children(each))]

    def _refers_to_member(self, value: Any) -> bool:
        if not isinstance(value, FunctionType):
            return id(value) in self._member_ids
        variables = [*object_graph.get_closure_values(value), *object_graph.get_default_values(value)]
        if not object_graph.is_from_pytorch(value):
            variables += object_graph.get_global_values(value).values()
        return any(map(self._is_bound, variables))
