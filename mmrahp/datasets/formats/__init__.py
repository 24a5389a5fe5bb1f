"""One self-registering reader per file format, and the writers of `mmrahp convert`."""
