"""The stored format, the formats of other libraries, and the audit."""
