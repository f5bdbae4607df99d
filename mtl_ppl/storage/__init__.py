"""Saved fits. The format is in docs/files.md, and every change to it needs a migration."""
