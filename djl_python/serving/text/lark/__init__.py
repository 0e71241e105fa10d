"""A request's grammar in Lark, the notation that llguidance compiles."""
