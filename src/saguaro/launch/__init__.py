"""From settings to objects: placement, assembly and child processes."""
