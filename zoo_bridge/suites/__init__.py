"""One module for each foreign suite, and the registry of ids."""
