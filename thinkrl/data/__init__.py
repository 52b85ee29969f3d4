"""Records, readers, chat rendering and collation."""

from thinkrl.data.batch import Batch
from thinkrl.data.records import Episode, Task, Trace

__all__ = ["Batch", "Episode", "Task", "Trace"]
