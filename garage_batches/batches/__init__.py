"""The batch types, and single steps."""
