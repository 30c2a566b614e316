"""Images: camera encodings, decoding, files, preprocessing and drawing."""
