"""`Dataset` and its views, and reading and writing any format."""
