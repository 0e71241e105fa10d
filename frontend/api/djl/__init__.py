"""DJL Serving's inference API."""
