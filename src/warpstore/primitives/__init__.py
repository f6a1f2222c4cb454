"""Sort, scan, unique and cast on the device."""
