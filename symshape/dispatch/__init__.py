"""From a call that torch makes to the handler that runs it. ``routes`` has the table."""
