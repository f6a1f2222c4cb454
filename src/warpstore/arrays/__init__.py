"""Files as arrays, through a page cache in the device's memory."""
