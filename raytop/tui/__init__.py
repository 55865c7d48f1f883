"""The live screen. Only `terminal` imports curses."""
