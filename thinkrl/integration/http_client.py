from thinkrl.integration.http.client import map_in_threads  # noqa
