"""Stable-Baselines3 policies as opponents. Torch is imported only when one is converted."""
