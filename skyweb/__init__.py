"""Managed jobs and worker pools for ML teams."""

__version__ = "0.1.0"

# A client sends API_VERSION in the header API_VERSION_HEADER. The server refuses a version below OLDEST_API_VERSION or
# above its own. Raise API_VERSION when the client starts to need something that the last release's server lacks.
API_VERSION, OLDEST_API_VERSION = 2, 1
API_VERSION_HEADER = "Skyweb-Api-Version"
