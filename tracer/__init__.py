"""tensorsnoop: capture, store, analysis and reports. Nothing in here is public API."""
