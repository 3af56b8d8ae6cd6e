"""Chat templates, tool prompts and the parsing of calls."""
