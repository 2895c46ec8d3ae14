"""Scripts that train the embedded small models. They are not part of the installed package."""
