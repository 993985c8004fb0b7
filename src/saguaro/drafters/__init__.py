"""Ways to draft tokens. Each implements `NodeDrafter` of speculation/drafter.py."""
