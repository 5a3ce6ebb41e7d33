"""The format of uploads and outputs. The agent imports this package, so it keeps to Python 3.10's standard library.

A snapshot is a folder or a file at one moment. Its bytes and its manifest are chunks, each named by its SHA-256, and
the snapshot is named by its root chunk. Two snapshots share every chunk that did not change between them.
"""
