"""`thinkrl plan`: what a run will take of memory and disk, from the model's config alone."""
