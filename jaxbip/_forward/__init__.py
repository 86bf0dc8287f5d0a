"""Forward models: linear maps and ODEs."""
