"""`apply` with no masks: they are made from the user's own generations, checked, and cached."""
