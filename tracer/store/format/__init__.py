"""Encodes and decodes the parts of a trace file, as docs/format.md describes them."""
