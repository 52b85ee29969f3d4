"""Outside programs that ThinkRL talks to."""
