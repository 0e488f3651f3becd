"""The plugins, file objects, retries and tracing. The public names are in `tensorquay`."""
