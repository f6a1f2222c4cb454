"""Programs that try warpstore harder than its tests do. See docs/internals/testing.md."""
