"""The import path of DJL's async built-in handler."""
