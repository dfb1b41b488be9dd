"""Agents as ONNX files, which play without this package, JAX or torch."""

from zoo_bridge.export.api import export_onnx

__all__ = ["export_onnx"]
