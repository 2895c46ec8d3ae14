"""What `openattn bench` measures. It shows speed and never quality."""
