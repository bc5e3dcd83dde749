"""torch's own OpInfo samples, run with a dynamic dimension and compared with eager."""
