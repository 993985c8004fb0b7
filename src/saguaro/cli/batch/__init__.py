"""Files of prompts for saguaro generate: what each line asks for, and how its result is kept."""
