"""The limits on one request. docs/limits.md states them, or links to the page that does."""

MAX_JSON_VALUES = 1 << 24
MAX_JSON_OBJECTS = 1 << 20  # lists, objects and strings, all of which each garbage collection walks
MAX_PROMPTS = 1024
MAX_POOLED_PROMPTS = 4096
MAX_SCENE_PIXELS = 1 << 28
MAX_CHOICES = 16384
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARACTERS = 256
MAX_LISTED_IDS = 1 << 20
MAX_LISTED_OVER_PROMPTS = 1 << 23  # each prompt gets its own copy of the lists
MAX_PROCESSORS = 16
MAX_ADAPTERS = 1024
MAX_HIDDEN_VALUES = 1 << 26
MAX_ID_CHARACTERS = 256
MAX_SALT_CHARACTERS = 1 << 16
MAX_HEADER_BYTES = 1 << 16
MAX_PIPELINED = 64
SPARE_CONNECTIONS = 512  # beyond --max-queued-requests, so that a full server can still say so
MIN_BYTES_PER_SECOND = 1 << 10  # of an upload
