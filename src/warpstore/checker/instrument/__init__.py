"""Instruments a kernel's PTX with calls to the hooks in checker/device/."""
