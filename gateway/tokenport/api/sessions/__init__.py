"""The routes that make, read and delete recorded sessions."""
