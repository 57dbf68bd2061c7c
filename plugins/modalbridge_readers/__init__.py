"""Built-in data set readers. Each imports its library only when it opens a data set."""
