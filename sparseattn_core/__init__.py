"""What both plugins need: errors, artifact files, prompt sets, recipes and command plumbing."""
