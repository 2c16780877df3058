"""Which nodes, besides those that learn, a method has work for, and which methods understand each other."""

from fleetlearn.node import Method


def serves(method: Method) -> bool:
    """Whether roadside units have a part of their own."""
    return type(method).serve is not Method.serve


def has_cloud(method: Method) -> bool:
    return type(method).cloud is not Method.cloud


def find_protocol_class(method_class: type[Method]) -> type[Method]:
    """Return the class that defines the messages of `method_class`. Methods with the same one chat with each other.

    It is the nearest built-in base that communicates, or else the topmost base that defines `chat`, or else `run`.
    """
    bases = [base for base in method_class.__mro__ if issubclass(base, Method) and base is not Method]
    built_in = [
        base
        for base in bases
        if base.__module__.startswith("fleetlearn.methods.") and (base.chat, base.run) != (Method.chat, Method.run)
    ]
    custom = [base for name in ("chat", "run") for base in reversed(bases) if name in vars(base)]
    return [*built_in, *custom, method_class][0]
