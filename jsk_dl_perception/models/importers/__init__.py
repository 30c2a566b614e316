"""The importers. Each reads one file format and returns a `Model`.

To add a format, write a module here with a function from a `Descriptor` to a `Model`. It takes these steps, which
`import_chainercv` shows on a small scale:

1. `resolve_input` merges what the descriptor and the file say about the input with the format's usual values.
2. `make_canvas` and `normalise` start the graph, and the network's layers are added to the same `Builder`.
3. `build_model` ends it, from the `Decoded` boxes and scores.

Then list the function in `IMPORTERS` (models/loading.py), and the name of its head in `HEAD_NAMES`
(models/descriptor.py). A format whose network is described in a second file also goes into `CONFIG_SUFFIXES`
(models/catalog.py). An importer raises InputError for a bad file, and `import_model` puts the file's name before it.
"""
