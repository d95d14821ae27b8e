"""The command line, one file for each command. Each imports what it runs only when it runs."""
