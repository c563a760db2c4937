"""Files and folders: who may change them, where ours are, and how they are read, written and locked."""
