"""Exports of whole steps, and loading them. docs/export-format.md has the format."""
