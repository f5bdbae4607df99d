"""Saved fits: `schema` maps a fit to a document of plain data, and `files` stores a document.

The format is described in docs/files.md.
"""
