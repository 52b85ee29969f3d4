from thinkrl.integration.vllm.bridge import choose_bridge  # noqa
