"""Built-in recurrent memories."""
