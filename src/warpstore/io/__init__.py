"""Every call on a data file."""
