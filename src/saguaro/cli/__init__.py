"""The saguaro command: one thin file for each subcommand."""
