"""The `with` block of whatever kernels can be using."""

from abc import ABC, abstractmethod
from typing import Self

from warpstore.errors import KernelInterruptedError


class Closing(ABC):
    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, exception: object, traceback: object) -> None:
        """Ctrl-C must not turn into the error that it caused."""
        try:
            self.close()
        except KernelInterruptedError:
            if not isinstance(exception, KeyboardInterrupt):
                raise
