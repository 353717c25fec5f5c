class ExportError(Exception):
    """The model cannot be exported. The message gives the cause and the fix."""
