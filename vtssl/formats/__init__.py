"""How vtssl writes its files, and how it reads those of earlier releases."""
