"""Chooses the files of a folder that are uploaded."""
