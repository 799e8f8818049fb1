"""What one request may ask for. docs/limits.md states these, or links to the page that does."""

MOST_JSON_VALUES = 1 << 24
MAX_JSON_OBJECTS = 1 << 20  # lists, objects and strings: each collection of garbage walks them all
MOST_PROMPTS = 1024
MOST_POOLED_PROMPTS = 4096
MOST_SCENE_PIXELS = 1 << 28
MOST_CHOICES = 16384
MOST_BAD_WORDS = 1024
MOST_BAD_WORD_CHARACTERS = 256
MOST_LISTED_IDS = 1 << 20
MOST_LISTED_OVER_PROMPTS = 1 << 23  # each prompt gets its own copy of the lists
MOST_PROCESSORS = 16
MOST_TOOLS = 1024
MOST_NAME_CHARACTERS = 128
MOST_ADAPTERS = 1024
MOST_LAYERS = 256
MOST_HIDDEN_VALUES = 1 << 26
MOST_ID_CHARACTERS = 256
MAX_SALT_CHARACTERS = 1 << 16
MAX_HEAD_BYTES = 1 << 16
MAX_PIPELINED = 64
SPARE_CONNECTIONS = 512  # beyond --max-queued-requests, so that a full server can still say so
LEAST_BYTES_A_SECOND = 1 << 10  # of an upload
