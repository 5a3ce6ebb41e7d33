"""Every limit on a task file. docs/reference/limits.md lists them for users."""

MAX_FILE_BYTES = 1024 * 1024
MAX_DEPTH = 32
# For the next two limits, a YAML alias counts as a full copy of the value that it refers to.
MAX_VALUES = 50_000
MAX_EXPANDED_CHARACTERS = 4 * MAX_FILE_BYTES

MAX_TASKS = 100
MAX_JOBS = 100_000
MAX_PRIORITY = 1000
MAX_NODES = 1024
MAX_WORKERS = 10_000
MAX_ALTERNATIVES = 256
MAX_MOUNTS = 100
MAX_NAME_LENGTH = 128
MAX_PATH_LENGTH = 4096
MAX_LABELS = 64
MAX_LABEL_LENGTH = 256
MAX_NUMBER = 10**9
MAX_VARIABLES = 250_000  # Limits the count of --env and --secret variables times the number of tasks.
MAX_SECRET_LINES = 2000

# Linux cannot start a program if one `NAME=value\0` exceeds 128 KiB, or if its whole environment exceeds about 2 MiB.
MAX_VARIABLE_BYTES = 128 * 1024
MAX_ENVIRONMENT_BYTES = 1024 * 1024

MAX_PROBLEMS = 100
