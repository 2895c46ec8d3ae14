"""The `openattn` command. `app` declares the options, and imports each command's work only when it runs."""
