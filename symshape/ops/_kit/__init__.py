"""What the families share. No family imports another."""
