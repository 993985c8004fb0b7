"""The limits on requests. Each lies well above ordinary use, and docs/serving.md lists them."""

# Of one body.
BODY_BYTES = 8 << 20  # without the data of its images
BODY_WITH_IMAGES_BYTES = 64 << 20  # where a model can see
NESTING = 64
CONTAINERS = 1 << 17  # JSON objects and arrays
KEYS = 300_000  # room for the largest logit_bias
VALUES = 1 << 21

# Of one field.
MESSAGES = 1 << 14  # with each result of a tool as one; also the calls, the documents, and Ollama's images
TOOLS = 1024
TEMPLATE_VARIABLES = 1024
SAMPLES = 128  # n
STOPS = 64
STOP_CHARACTERS = 1024
SALT_CHARACTERS = 1024
BIASES = 1 << 18
SCHEMA_CHARACTERS = 256 << 10
TOKENIZED = 1 << 20  # by the routes that only count or convert tokens
INPUTS = 2048  # to embed or to rank, as OpenAI has it

# Of the fields that multiply each other.
SEQUENCES = 1024  # prompts times n
PROMPT_TOKENS = 1 << 24  # the prompts' tokens times n
SCORES = 1 << 21  # the same, times the logprobs that `echo` gives for each
SHARED_CHARACTERS = 1 << 23  # prompts times the size of their stops, biases and schema

# Of all requests together.
HELD_BYTES = 256 << 20  # of the bodies of requests that have not ended
WORKING_BYTES = BODY_BYTES + (2 << 20)  # of those that are being parsed and tokenized
WORKERS = 32
STORED_BYTES = 64 << 20  # of the output items that Responses keeps for references

# A client may take this long to send its headers.
HEADERS_S = 10.0
# It may pause this long in sending its body, or in making room for the next piece of a reply.
STALL_S = 30.0
BODY_S = 300.0
# A stream that has been silent for this long gets an event that says nothing.
KEEP_ALIVE_S = 5.0
# After SIGTERM, running requests have this long to finish.
DRAIN_S = 120
