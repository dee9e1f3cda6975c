"""How a model writes tool calls. One description, read off its template, serves the parser and the grammar."""
