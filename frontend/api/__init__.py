"""One module for each family of routes. A dialect parses its requests and renders its replies and errors."""
