"""Outside programs for rewards and tools to use: the code sandbox, and chat servers.

The client for vLLM needs torch, so it is apart, in `thinkrl.integration.vllm_client`.
"""

from thinkrl.integration.chat.client import ChatClient, ChatConfig, ChatError
from thinkrl.integration.chat.replies import Reply
from thinkrl.integration.sandbox.runner import Execution, Sandbox, SandboxConfig, SandboxError

__all__ = [
    "ChatClient",
    "ChatConfig",
    "ChatError",
    "Execution",
    "Reply",
    "Sandbox",
    "SandboxConfig",
    "SandboxError",
]
