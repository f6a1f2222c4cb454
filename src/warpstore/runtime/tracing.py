"""How the public classes appear to torch.compile. This never imports PyTorch."""

from typing import TypeVar

_Class = TypeVar("_Class", bound=type)


def compilable(cls: _Class) -> _Class:
    """Mark a public class whose methods may be called inside a compiled function."""
    return cls
