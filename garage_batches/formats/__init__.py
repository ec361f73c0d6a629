"""The file formats of other libraries. docs/reference/formats.md describes them."""
