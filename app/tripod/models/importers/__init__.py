"""The importers, one for each model format. They run in a child process, since vendor runtimes may crash."""
