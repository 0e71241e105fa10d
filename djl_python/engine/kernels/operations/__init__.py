"""What a decoder's program is made of. Each operation is a record, and a kernel that `decoder.forward` calls with it.

Buffers are `[rows, width]`, padded with zeros that products may read. A column is an index into their rows.
"""
