"""One module a format. Each turns files into rows."""
