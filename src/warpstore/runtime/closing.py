"""The context manager of containers that can be closed."""

from abc import ABC, abstractmethod
from typing import Self

from warpstore.errors import Error, KernelInterruptedError, LostWritesError


class Closing(ABC):
    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        """Close. Ctrl-C or a kernel's error must not turn into the error that it caused."""
        try:
            self.close()
        except KernelInterruptedError as error:
            if not isinstance(exception, KeyboardInterrupt):
                raise
            for note in getattr(error, "__notes__", ()):
                exception.add_note(note)
        except LostWritesError as error:
            if not isinstance(exception, Error | KeyboardInterrupt):
                raise
            exception.add_note(str(error))
