"""The command line. Importing it loads no numerical library."""
