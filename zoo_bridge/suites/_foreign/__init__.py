"""What the modules for foreign suites share."""
