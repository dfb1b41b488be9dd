"""Speed measurements, behind `zoo-bridge bench` and `benchmarks/`. Nothing here is public."""

__all__: list[str] = []
