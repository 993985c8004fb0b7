"""Starting an engine: resolve the settings, plan, and build. `assembly.py` runs those three steps."""
