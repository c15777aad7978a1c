"""Reads and rewrites programs in the old IR (`FLAGS_enable_pir_api=0`).

They give the same records as PIR does. See docs/old-ir.md.
"""
