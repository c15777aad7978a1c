"""The old IR (`FLAGS_enable_pir_api=0`), as the same records that PIR gives. See docs/old-ir.md."""
