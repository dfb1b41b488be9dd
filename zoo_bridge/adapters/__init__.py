"""One module for each consumer's API. All but the Jumanji view drive the runner."""
