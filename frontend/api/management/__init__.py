"""DJL Serving's management API, for models and their adapters."""
