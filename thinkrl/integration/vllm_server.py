from thinkrl.integration.vllm.server import serve  # noqa
