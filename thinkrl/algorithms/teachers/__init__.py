"""What a student is distilled from: another model, a server, or itself with a hint."""
