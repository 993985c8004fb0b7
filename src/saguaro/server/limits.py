"""What the server refuses. Each limit lies well above ordinary use, and docs/serving.md lists them."""

BODY_BYTES = 8 << 20
NESTING = 64
SAMPLES = 128  # n
SEQUENCES = 1024  # prompts times n
STOPS, STOP_CHARACTERS = 64, 1024
SCHEMA_CHARACTERS = 256 << 10
# A client may take this long to send its body, or to make room for the next piece of a reply.
STALL_S = 30.0
# A stream that has been silent for this long gets an event that says nothing.
KEEP_ALIVE_S = 5.0
# After SIGTERM, running requests have this long to finish.
DRAIN_S = 120
