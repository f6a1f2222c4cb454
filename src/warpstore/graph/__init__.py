"""Graph algorithms over edges that stay on disk."""

__all__: list[str] = []
