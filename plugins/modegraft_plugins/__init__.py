"""The built-in plugins, one module per entry point."""
