"""The `cpu` device's one kind of event."""

from warpstore.backends.protocol import Stream


class Past:
    """Work is complete when the call that asked for it returns."""

    def done(self) -> bool:
        return True

    def hold(self, stream: Stream) -> None:
        return
