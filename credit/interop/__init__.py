"""Files that other programs and people write, and the files that we write for them."""
