"""Importers. They run in a child process, because they load vendor runtimes and may crash."""
