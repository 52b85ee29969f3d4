"""Python objects in a config. They are stored as files, so that every command can read them."""
