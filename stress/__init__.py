"""Programs for developers that try warpstore harder than its tests do. See docs/testing.md."""
