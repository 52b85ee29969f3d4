from thinkrl.integration.chat.client import ChatClient, ChatConfig, ChatError  # noqa
