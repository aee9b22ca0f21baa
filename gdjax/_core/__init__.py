"""The machinery that every entry point shares. It knows no method and no concrete set."""
