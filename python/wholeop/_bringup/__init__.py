"""Test vectors, and the search for the op that a backend gets wrong."""
