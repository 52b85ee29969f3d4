"""The file formats and row layouts behind `thinkrl.data.readers.sources`."""
