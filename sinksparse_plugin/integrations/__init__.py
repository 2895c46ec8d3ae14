"""The hosts that the plugin runs in. Only these packages and `cli` import a framework."""
