"""Models: every importer yields a `Model`, one form of ONNX graph, so engines never see a file format.

A `model` setting becomes a `Descriptor` (catalog.py), from which an importer makes a `Model` (loading.py).
importers/__init__.py says how to add a file format, and heads/__init__.py how to add a kind of ONNX export.

Clients import only catalog, descriptor, external_data, limits, model_files, names and prototxt, which must not load
ONNX or its runtime.
"""
