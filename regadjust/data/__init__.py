"""Tables and files to checked columns."""
