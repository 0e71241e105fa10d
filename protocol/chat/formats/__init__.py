"""How models mark their thoughts and write their calls: rows of data, and a reader and a writer for them."""
