"""Analysis after a launch: decides from the log which suspect pairs race, and why."""
