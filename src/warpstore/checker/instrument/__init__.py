"""Puts calls to the hooks of checker/device/ into a kernel's PTX."""
