"""One module for each format. Each turns files into rows."""
