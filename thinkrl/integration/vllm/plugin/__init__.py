"""Modules that run inside vLLM, where ThinkRL may be absent.

`thinkrl serve` puts this folder on the server's path. They import only the standard library, torch
and vLLM.
"""
