"""The man pages and completions, which are generated from the verbs."""
