"""The frozen ``Layout`` and view algebra over it. No tensors."""
