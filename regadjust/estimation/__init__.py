"""The statistics, on small matrices. docs/mathematics.md uses the same symbols."""
