"""Finds probe sites in libraries by disassembly."""
