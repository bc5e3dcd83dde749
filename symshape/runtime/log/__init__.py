"""What a block remembers for its reports, and the lines of source that it names."""
