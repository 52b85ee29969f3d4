"""Records, readers, chat rendering and collation."""

from thinkrl.data.batch import Batch
from thinkrl.data.images import Image
from thinkrl.data.records import Episode, Message, Row, Task, Trace

__all__ = ["Batch", "Episode", "Image", "Message", "Row", "Task", "Trace"]
