from thinkrl.data import Episode, Task, Trace
from thinkrl.data.records import Row


def make_episode(completion, *, prompt="q", finish_reason="stop_token", **columns):
    messages = ({"role": "user", "content": "q"},)
    task = Task(Row({"prompt": prompt, **columns}, "rows.jsonl, line 3"), messages, (1,))
    trace = Trace((1, 8, 9), (False, True, True), finish_reason=finish_reason)
    return Episode(task, (*messages, {"role": "assistant", "content": completion}), (trace,))
