"""Ids and tags, which may hold any characters, as text that shows what it is."""


def printable(text: object, longest: int | None = None) -> str:
    """With control characters and the like as their escapes, and cut in the middle if too long."""
    shown = str(text)
    if not shown.isprintable():
        shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in shown)
    if longest is None or len(shown) <= longest:
        return shown
    return f"{shown[: longest // 2]}…{shown[-(longest // 2 - 1) :]}"
