"""The file formats of other libraries. docs/formats.md describes them."""
