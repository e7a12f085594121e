"""Mooncake's Python API, served by kvferry."""
