"""A file per verb: arguments and printing. Each has arguments(parser) and execute(options)."""
