"""Every fixed limit, in one place. docs/limits.md explains them."""

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB
HOUR = 3600.0
DAY = 24 * HOUR

MAX_WRITE_ITEMS = 100_000
MAX_WRITE_BYTES = 4 * GIB
MAX_WRITE_PARTS = 65_536
MAX_BATCH_ITEMS = 100_000
# One rank's list of positions and sizes must fit one message.
MAX_SHARE_ITEMS = 25_000
MAX_BATCH_TOKENS = 2**40
MAX_RANKS = 4096
MAX_READERS = 64
MAX_SOURCES = 256
MAX_PAGE_ITEMS = 5000

# The marks of all of an episode's turns must fit one message, and so must the state of a group's episodes.
MAX_TURNS = 1000
MAX_GROUP_SIZE = 1024
MAX_CALLS = 4 * MAX_TURNS
MAX_EPISODE_BYTES = 256 * MIB
MAX_STATE_BYTES = 16 * MIB
MAX_WEIGHTS_BYTES = 4 * KIB
MAX_REASON_BYTES = 1000

MAX_NAME_LENGTH = 64
# Ids are indexed, and PostgreSQL refuses index keys over 2,704 bytes.
MAX_ID_BYTES = 256
MAX_UID_BYTES = 900
MAX_FIELDS = 128
MAX_DEPTH = 64
MAX_DIMENSIONS = 16
MAX_INT = 2**63 - 1
MIN_INT = -MAX_INT - 1
# Sums of weights must stay exact enough to give probabilities, and their inverses finite.
MIN_WEIGHT, MAX_WEIGHT = 1e-9, 1e9

# Records are stored and sent in pieces of this size; eight of them fit NATS's default 1 MiB message.
PIECE_BYTES = 120 * KIB
MESSAGE_BYTES = MIB
MIN_MESSAGE_BYTES = 256 * KIB
# NATS counts headers against its limit, and closes the connection of a client that goes over.
ENVELOPE_BYTES = 8 * KIB

# With a payload store, a write of this size goes there. Below it, a sync more costs more than it saves.
PLACED_WRITE_BYTES = 256 * KIB
# An object is closed at this size, so that the next is encoded while it is synced, and freed apart from it.
OBJECT_BYTES = 4 * MIB
# A tensor of this size is stored once, however often its write repeats it.
SHARED_BYTES = 64 * KIB
MAX_EXTENTS = 256
MAX_RESERVED_OBJECTS = 32

PART_LIFETIME = 6 * HOUR
REQUEST_LIFETIME = 7 * DAY
