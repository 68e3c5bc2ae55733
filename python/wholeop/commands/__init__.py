"""The subcommands of ``wholeop``, one in each module."""
