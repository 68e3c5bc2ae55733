"""Keeps those layers of other libraries whole that are too large to be raised from small ops."""

from wholeop.integrations.layers import experts, flex, scans, varlen  # noqa: F401
