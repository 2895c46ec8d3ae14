"""The default search: once for each KV head, open the clusters that may matter, and scan only their codes."""
