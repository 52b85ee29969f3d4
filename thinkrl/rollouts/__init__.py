"""Every way from tasks to episodes, and the runner that the commands share."""
