"""Checks that need environments of their own. Run them from the checkout with `python -m`."""
