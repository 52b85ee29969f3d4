"""Training on several processes: joining the job, and the engines that shard weights."""
