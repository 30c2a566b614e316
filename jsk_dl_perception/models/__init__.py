"""Models: every importer yields one ONNX graph form, so engines never see a file format."""
