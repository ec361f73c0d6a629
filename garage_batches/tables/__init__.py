"""What the formats share: from a file's named columns to a table of episodes, and back."""
